"""The workloads of gpu_check.py, which use random weights and random tokens.

To profile one, call it directly: `run_grid(SyntheticBenchmark(LLAMA_CONFIG, "cuda", use_peers=False))`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from cale_bench.engine.engine import Engine, release_caches
from cale_bench.engine.model import Model
from speed.cells import (
    UNMODIFIED_CELL,
    BenchmarkCell,
    create_dco_cell,
    create_grid_cells,
    create_layer_search_cells,
)
from speed.hf_loops import BatchLoop, generate_with_hooks, generate_with_kv_cache, score_choices
from speed.matmul_limit import print_matmul_limit
from speed.peers import compare_with_peer, create_loop_peer
from speed.random_models import ConfigValues, create_random_hf_model, create_random_model
from speed.synthetic_requests import IFEVAL_LENGTH_DIVISOR, RequestGenerator, create_length_stop_condition
from speed.timing import EngineMeasurement, free_memory, measure_engine, print_line
from speed.token_requests import Request, RequestOutputs, compute_engine_outputs

PEER_BUDGET_SECONDS = 5  # for each peer, excluding the search for its batch size
WARM_UP_ROW_FRACTION = 1 / 16
WARM_UP_NEW_TOKENS = 8

# One of the `RequestGenerator.create_*_requests` methods.
RequestFactory = Callable[[RequestGenerator, int], list[Request]]


@dataclass
class SyntheticBenchmark:
    """A model with random weights and its engine, which all workloads share."""

    config: ConfigValues
    device: str
    scale: float = 1  # multiplies row counts and PEER_BUDGET_SECONDS
    use_peers: bool = True
    dtype: torch.dtype = torch.bfloat16

    @cached_property
    def model(self) -> Model:
        return create_random_model(self.config, self.device, self.dtype)

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.model)

    def create_requests(self, factory: RequestFactory, row_count: float, seed: int = 0) -> list[Request]:
        generator = RequestGenerator(self.config["vocab_size"], seed)
        return factory(generator, max(2, round(row_count * self.scale)))

    def compute_outputs(self, requests: Sequence[Request], cells: Sequence[BenchmarkCell]) -> RequestOutputs:
        return compute_engine_outputs(self.engine, self.model, requests, cells)

    def measure_engine(
        self, factory: RequestFactory, *, row_count: int, cells: Sequence[BenchmarkCell] = (UNMODIFIED_CELL,)
    ) -> EngineMeasurement:
        requests = self.create_requests(factory, row_count)
        warm_up_requests = [
            replace(request, stop_condition=create_length_stop_condition(WARM_UP_NEW_TOKENS))
            for request in self.create_requests(factory, row_count * WARM_UP_ROW_FRACTION, seed=1)
        ]
        return measure_engine(
            requests,
            cells,
            warm_up=partial(self.compute_outputs, warm_up_requests, cells),
            run_workload=partial(self.compute_outputs, requests, cells),
        )

    @contextmanager
    def use_hf_model(self) -> Iterator[Any]:
        """Free the engine's KV cache, yield an unmodified copy of the model, and free that copy on exit."""
        release_caches()
        free_memory()
        # With None, transformers selects SDPA if the architecture supports it.
        hf_model = create_random_hf_model(self.config, self.device, self.dtype, attn_implementation=None)
        try:
            yield hf_model
        finally:
            hf_model.to("meta")  # frees the weights, although the caller still has a reference
            free_memory()

    def compare_with_loop(
        self,
        measurement: EngineMeasurement,
        loop: BatchLoop,
        batch_sizes: Sequence[int],
        cell_stride: int = 1,
    ) -> None:
        if not self.use_peers:
            return
        with self.use_hf_model() as hf_model:
            compare_with_peer(
                create_loop_peer(loop, hf_model, batch_sizes),
                measurement,
                budget_seconds=PEER_BUDGET_SECONDS * self.scale,
                cell_stride=cell_stride,
            )


def run_nq_swap(benchmark: SyntheticBenchmark) -> None:
    measurement = benchmark.measure_engine(RequestGenerator.create_nq_swap_requests, row_count=768)
    new_token_count = sum(request.max_new_tokens for request in measurement.requests)
    with benchmark.use_hf_model() as hf_model:
        print_matmul_limit(hf_model, measurement, new_token_count)
    benchmark.compare_with_loop(measurement, generate_with_kv_cache, batch_sizes=(32, 64, 128, 256, 512))


def run_triviaqa(benchmark: SyntheticBenchmark) -> None:
    measurement = benchmark.measure_engine(RequestGenerator.create_triviaqa_requests, row_count=1024)
    benchmark.compare_with_loop(measurement, generate_with_kv_cache, batch_sizes=(32, 64, 128, 256))


def run_truthfulqa(benchmark: SyntheticBenchmark) -> None:
    measurement = benchmark.measure_engine(RequestGenerator.create_truthfulqa_requests, row_count=400)
    benchmark.compare_with_loop(measurement, score_choices, batch_sizes=(1, 2, 4, 8, 16))


def run_ifeval(benchmark: SyntheticBenchmark) -> None:
    print_line(f"  outputs are 1/{IFEVAL_LENGTH_DIVISOR} of their real length")
    measurement = benchmark.measure_engine(RequestGenerator.create_ifeval_requests, row_count=512)
    benchmark.compare_with_loop(measurement, generate_with_kv_cache, batch_sizes=(128, 256))


def run_xsum(benchmark: SyntheticBenchmark) -> None:
    measurement = benchmark.measure_engine(RequestGenerator.create_xsum_requests, row_count=256)
    benchmark.compare_with_loop(measurement, generate_with_kv_cache, batch_sizes=(32, 64, 128))


def run_layer_search(benchmark: SyntheticBenchmark) -> None:
    cells = create_layer_search_cells(benchmark.model.depth)
    measurement = benchmark.measure_engine(
        RequestGenerator.create_nq_swap_requests, row_count=80, cells=cells
    )
    # All cells take the peer the same time, so it runs only two.
    benchmark.compare_with_loop(
        measurement, generate_with_hooks, batch_sizes=(16, 32, 64, 128, 256, 512), cell_stride=len(cells) // 2
    )


def run_grid(benchmark: SyntheticBenchmark) -> None:
    cells = create_grid_cells(benchmark.model.depth)
    measurement = benchmark.measure_engine(
        RequestGenerator.create_nq_swap_requests, row_count=256, cells=cells
    )
    benchmark.compare_with_loop(measurement, generate_with_kv_cache, batch_sizes=(32, 64, 128))
    benchmark.compare_with_loop(measurement, generate_with_kv_cache, batch_sizes=(1,))


def run_dco(benchmark: SyntheticBenchmark) -> None:
    """Print DCO's overhead. No request has an EOS token, so both cells generate the same number of tokens."""
    dco_cell = create_dco_cell(benchmark.model.shape)
    for factory, row_count, dominant_tokens in (
        (RequestGenerator.create_nq_swap_requests, 384, "prompts"),
        (RequestGenerator.create_ifeval_requests, 128, "new tokens"),
    ):
        greedy_seconds = benchmark.measure_engine(factory, row_count=row_count).seconds
        dco_seconds = benchmark.measure_engine(factory, row_count=row_count, cells=[dco_cell]).seconds
        overhead = dco_seconds / greedy_seconds - 1
        print_line(f"  mostly {dominant_tokens}: dco takes {overhead:+.1%} time over greedy")


WORKLOADS = {
    "nq_swap": run_nq_swap,
    "triviaqa": run_triviaqa,
    "truthfulqa": run_truthfulqa,
    "ifeval": run_ifeval,
    "xsum": run_xsum,
    "layers": run_layer_search,
    "grid": run_grid,
    "dco": run_dco,
}
