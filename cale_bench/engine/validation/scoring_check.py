"""Runs a scoring function on synthetic and real log-probabilities, taps and summaries, for `invariance`."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from cale_bench.engine.edits import Site
from cale_bench.engine.hooks import is_builtin_function
from cale_bench.engine.jobs import ScoringFunction, Stream, Summary, Tap
from cale_bench.engine.model import Model
from cale_bench.engine.validation.hook_check import sample_activations
from cale_bench.engine.validation.invariance import (
    ROW_COUNT,
    CheckBatch,
    InvarianceCheck,
    get_tolerance,
    normalize_output,
)
from cale_bench.engine.validation.real_inputs import RealInputs

TAP_SCALE_EXPONENTS = -1.0, 1.5  # powers of 10
CANDIDATE_COUNT = 4  # the number of tokens that can be the most probable in any row of any stream
PROMPT_COUNT = 3  # the number of distinct summaries


def create_top_probabilities() -> Tensor:
    """Return the top token's probability in each row, so that rows lie on both sides of any threshold."""
    reference = [1e-4, *torch.linspace(0.02, 0.98, ROW_COUNT - 3).tolist(), 0.995, 0.9999]
    return torch.tensor(reference + [1e-4] * ROW_COUNT + [0.9999] * ROW_COUNT)


def sample_log_probabilities(
    top_probabilities: Tensor, candidates: Tensor, vocabulary_size: int, generator: torch.Generator
) -> Tensor:
    """Return [rows, vocabulary]. The second token is often nearly tied, so a weak effect moves the argmax."""
    top = top_probabilities[:, None]
    second = top.minimum(0.9 * (1 - top)) * (1 - 10 ** (-3 * torch.rand(top.shape, generator=generator)))
    logits = torch.randn(len(top), vocabulary_size, generator=generator).mul_(0.2 + 3 * top.sqrt())
    probabilities = logits.softmax(-1).mul_(1 - top - second)
    order = torch.rand(len(top), len(candidates), generator=generator).argsort(-1)
    return probabilities.scatter_add_(-1, candidates[order[:, :2]], torch.cat([top, second], -1)).log_()


class ScoringCheck(InvarianceCheck):
    """Checks a scoring function as one function with its user-defined tap views and summary functions."""

    max_row_count = 2 * ROW_COUNT + 1
    has_wide_rows = True

    def __init__(
        self,
        scoring_function: ScoringFunction,
        streams: Sequence[Stream],
        model: Model,
        real_inputs: RealInputs,
        *,
        ranking_only: bool,
    ) -> None:
        self.scoring_function = scoring_function
        self.real_inputs = real_inputs
        self.ranking_only = ranking_only
        self.streams = [(stream, stream.model or model) for stream in streams]
        self.signature = tuple(_get_stream_signature(stream) for stream in streams)
        dtypes = [
            stream_model.dtype for stream, stream_model in self.streams if stream.taps or stream.summary
        ]
        self.tolerance = max(get_tolerance(dtype, model.lm_head_device) for dtype in (torch.float32, *dtypes))

    def sample_inputs(self, generator: torch.Generator) -> list[Tensor]:
        vocabulary_size = min(model.config.vocab_size for _, model in self.streams)
        candidates = torch.randperm(vocabulary_size, generator=generator)[:CANDIDATE_COUNT]
        top_probabilities = create_top_probabilities()
        inputs: list[Tensor] = []
        for stream, model in self.streams:
            log_p = sample_log_probabilities(
                top_probabilities, candidates, model.config.vocab_size, generator
            )
            if inputs and inputs[0].shape == log_p.shape:  # streams nearly agree in some rows
                log_p[::4] = inputs[0][::4].lerp(log_p[::4], 0.02).log_softmax(-1)
            inputs.append(log_p)
            get_activations = partial(
                sample_activations, model, scale_exponents=TAP_SCALE_EXPONENTS, generator=generator
            )
            inputs += _collect_activations(stream, model, get_activations)
            top_probabilities[:ROW_COUNT] = top_probabilities[torch.randperm(ROW_COUNT, generator=generator)]
        return inputs

    def get_real_inputs(self) -> list[Tensor]:
        rows = self.real_inputs.select_prediction_rows(self.streams[0][1])
        inputs: list[Tensor] = []
        for stream, model in self.streams:
            inputs.append(self.real_inputs.compute_log_probabilities(model, rows))
            get_activations = partial(self.real_inputs.get_activations, model, rows=rows)
            inputs += _collect_activations(stream, model, get_activations)
            # No edit is applied, so the next stream gets other positions in half of the rows.
            rows[1::2] = rows[3::2] + rows[1:2]
        return inputs

    @torch.inference_mode()
    def compute_outputs(self, inputs: list[Tensor], batch: CheckBatch) -> list[Tensor]:
        remaining_inputs = iter(inputs)
        arguments = []
        for stream, model in self.streams:
            arguments.append(next(remaining_inputs)[batch.rows])
            for tap in stream.taps:
                activations = next(remaining_inputs)[batch.rows].to(model.lm_head_device)
                if tap.view and not _has_builtin_view(tap):
                    activations = tap.view(model, activations)
                arguments.append(activations)
            if stream.summary:
                arguments.append(_compute_summaries(stream.summary, model, next(remaining_inputs), batch))
        device = self.streams[0][1].lm_head_device
        scores = self.scoring_function(*(argument.to(device) for argument in arguments))
        scores = normalize_output(scores[batch.compared_indices])
        if self.ranking_only:
            scores = scores - scores.amax(-1, keepdim=True)
        return [scores]

    def measure_error(self, actual: Tensor, expected: Tensor) -> Tensor:
        magnitude = actual.abs().maximum(expected.abs()).add_(1)
        return (actual - expected).abs_().div_(magnitude).amax(-1)


def _get_stream_signature(stream: Stream) -> tuple[Hashable, ...]:
    """Return the block of the stream's summary, then the (site, block) of each tap."""
    summary_block = stream.summary.block if stream.summary else None
    return (summary_block, *((tap.site, tap.block) for tap in stream.taps))


def _has_builtin_view(tap: Tap) -> bool:
    return tap.view is not None and is_builtin_function(tap.view)


@torch.inference_mode()
def _collect_activations(
    stream: Stream, model: Model, get_activations: Callable[[Site, int], Tensor]
) -> list[Tensor]:
    """Return an input for each tap, then one for the summary.

    A built-in view needs no check and can cost more than the scoring function, so it is applied once, here.
    """
    inputs = []
    for tap in stream.taps:
        activations = get_activations(tap.site, tap.block)
        if tap.view and _has_builtin_view(tap):
            activations = tap.view(model, activations.to(model.lm_head_device)).cpu()
        inputs.append(activations)
    if stream.summary:
        inputs.append(get_activations(Site.BLOCK_OUTPUT, stream.summary.block))
    return inputs


def _compute_summaries(summary: Summary, model: Model, activations: Tensor, batch: CheckBatch) -> Tensor:
    """Return a summary for each row. Rows share `PROMPT_COUNT` prompts, since a summary is expensive."""
    prompt_indices = [row % PROMPT_COUNT for row in batch.rows]
    summaries = {
        index: summary.make(
            model, activations[index:ROW_COUNT:PROMPT_COUNT].to(model.lm_head_device, copy=True)
        )
        for index in set(prompt_indices)
    }
    return torch.stack([summaries[index] for index in prompt_indices])
