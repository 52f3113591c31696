"""Piecewise CUDA graphs, for batches so small that kernel launches would dominate a block's time.

A block is captured as several segments. Attention and hooks run eagerly between the segments, so a graph
does not depend on the sequences in the batch, and a hook can be any Python code.
"""

import gc
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cale_bench.engine.attention.base import round_up
from cale_bench.engine.edits import Site
from cale_bench.engine.layers.rotary import PositionEmbeddings
from cale_bench.engine.model import ActivationTransform, Shard

# A batch is padded to a power of two or to a multiple of GRAPH_TOKEN_ALIGNMENT, whichever is smaller.
MIN_GRAPH_TOKENS = 16
GRAPH_TOKEN_ALIGNMENT = 128
MAX_GRAPH_TOKENS = 1024


class GraphCapturer:
    """Wraps all the CUDA calls that graph capture needs."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        # All graphs share one pool, since no tensor in it outlives one call of a block.
        self.memory_pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        """Switch to the capture stream, with garbage collection disabled.

        CUDA cannot capture on the default stream, and a capture fails if a graph is destroyed during it.
        """
        previous_stream = torch.cuda.current_stream(self.stream.device)
        was_gc_enabled = gc.isenabled()
        self.stream.wait_stream(previous_stream)
        gc.disable()
        try:
            with torch.cuda.stream(self.stream):
                try:
                    yield
                finally:
                    if torch.cuda.is_current_stream_capturing():  # an exception interrupted the capture
                        self.end_capture()
        finally:
            previous_stream.wait_stream(self.stream)
            if was_gc_enabled:
                gc.enable()

    def begin_capture(self) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin(self.memory_pool, capture_error_mode="thread_local")

    def end_capture(self) -> Callable[[], None]:
        """Finish the capture, and return the function that replays the graph."""
        self.graph.capture_end()
        return self.graph.replay


class GraphSegment(NamedTuple):
    """The part of a block between two eager operations."""

    replay: Callable[[], None]
    site: Site | None  # where the segment ends: None at attention, and BLOCK_OUTPUT for the last segment
    buffers: list[Tensor]  # the segment's outputs; the next segment reads its input from buffers[0]
    attention_arguments: tuple[Any, ...]  # scale, sliding_window and softcap, if `site` is None


class PiecewiseGraphRunner:
    """Runs the blocks of one shard, since graphs, their memory pool and their buffers belong to a device."""

    def __init__(self, shard: Shard) -> None:
        self.model = shard.model
        self.device = shard.device
        self.capturer = GraphCapturer(shard.device)
        # The key is the block index, the padded token count and the hooked sites.
        self.captured_segments: dict[tuple[int, int, frozenset[Site]], list[GraphSegment]] = {}
        self.buffers: dict[Hashable, Tensor] = {}  # each [MAX_GRAPH_TOKENS, ...], shared by all graphs

    def run_block(
        self,
        index: int,
        hidden: Tensor,
        transforms: Mapping[Site, ActivationTransform],
        compute_attention: Callable[..., Tensor],
        position_embeddings: PositionEmbeddings,
    ) -> Tensor:
        """Compute the result of `Model.run_block` by replaying graphs, which are captured on first use.

        The padding rows hold stale values, which do not affect the other rows.
        """
        token_count = len(hidden)
        if token_count > MAX_GRAPH_TOKENS:
            return self.model.run_block(index, hidden, transforms, compute_attention, position_embeddings)
        power_of_two = max(MIN_GRAPH_TOKENS, 1 << (token_count - 1).bit_length())
        padded_count = min(power_of_two, round_up(token_count, GRAPH_TOKEN_ALIGNMENT))
        input_buffers = self._copy_to_buffers("input", (hidden, *position_embeddings))
        sites = frozenset(transforms)
        key = index, padded_count, sites
        if key not in self.captured_segments:
            try:
                inputs = [buffer[:padded_count] for buffer in input_buffers]
                self.captured_segments[key] = self._capture_block(index, inputs, sites)
            except BaseException:
                # A discarded graph frees its stream's cuBLAS workspace, which the other graphs use too.
                new_capturer = GraphCapturer(self.device)
                self.captured_segments = {}
                self.capturer = new_capturer
                raise

        for replay, site, buffers, attention_arguments in self.captured_segments[key]:
            replay()
            outputs = [buffer[:token_count] for buffer in buffers]
            if site is None:
                outputs[0].copy_(compute_attention(*outputs, *attention_arguments))
            elif site is not Site.BLOCK_OUTPUT:
                outputs[0].copy_(transforms[site](outputs[0].clone()))  # a hook may store its input
        return outputs[0].clone()

    def _copy_to_buffers(self, name: Hashable, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        """Copy `tensors` to the first rows of the static buffers called `name`, and return the buffers."""
        buffers = []
        for index, tensor in enumerate(tensors):
            if (name, index) not in self.buffers:
                self.buffers[name, index] = tensor.new_zeros(MAX_GRAPH_TOKENS, *tensor.shape[1:])
            buffer = self.buffers[name, index]
            buffer[: len(tensor)].copy_(tensor)
            buffers.append(buffer)
        return buffers

    def _capture_block(self, index: int, inputs: list[Tensor], sites: frozenset[Site]) -> list[GraphSegment]:
        """Capture block `index`, split at attention and at `sites`.

        `inputs` holds the hidden states, followed by the position embeddings.
        """
        segments: list[GraphSegment] = []
        is_capturing = False

        def end_segment(
            site: Site | None, *tensors: Tensor, attention_arguments: tuple[Any, ...] = ()
        ) -> Tensor:
            buffers = self._copy_to_buffers(site, tensors)
            if is_capturing:
                segments.append(GraphSegment(self.capturer.end_capture(), site, buffers, attention_arguments))
                if site is not Site.BLOCK_OUTPUT:
                    self.capturer.begin_capture()
            return buffers[0][: len(tensors[0])]

        def end_segment_at_attention(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Tensor:
            return end_segment(None, query, key, value, attention_arguments=arguments)

        def run_segments() -> None:
            transforms = {site: partial(end_segment, site) for site in sites}
            output = self.model.run_block(
                index, inputs[0], transforms, end_segment_at_attention, tuple(inputs[1:])
            )
            end_segment(Site.BLOCK_OUTPUT, output)

        with self.capturer.use_capture_stream():
            run_segments()  # warm-up: the buffers and cuBLAS's workspace must exist before the capture
            is_capturing = True
            self.capturer.begin_capture()
            run_segments()
        return segments
