"""The workloads of bench.py, which use real models and datasets. Row counts suit two CPU cores in float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from speed.cells import (
    UNMODIFIED_CELL,
    BenchmarkCell,
    create_dco_cell,
    create_grid_cells,
    create_layer_search_cells,
    get_grid_layer,
)
from speed.hf_loops import generate_with_hooks, generate_with_kv_cache
from speed.matmul_limit import print_matmul_limit
from speed.peers import Peer, compare_with_peer
from speed.real_benchmark import DEFAULT_SETTINGS, RealBenchmark, add_gold_length_default, plan_single_grid
from speed.real_commands import time_config_commands, time_rerun, time_workers
from speed.real_peers import create_continuous_batching_peer, create_lm_eval_peer, create_transformers_peer
from speed.timing import EngineMeasurement, measure_seconds, print_line

BFLOAT16_SCALE = 3  # hardware with bfloat16 instructions is more than three times as fast
PEER_BUDGET_SECONDS = 30
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)

# Peers are created after cale-bench has run, so that its peak memory excludes their copy of the model.
PeerFactory = Callable[[RealBenchmark], Peer]


@dataclass(frozen=True)
class WorkloadOptions:
    """The command-line options of bench.py."""

    overrides: dict[str, str] = field(default_factory=dict)  # cale-bench settings
    scale: float | None = None
    peer_seconds: float = PEER_BUDGET_SECONDS
    batch_sizes: Sequence[int] = ()
    use_peers: bool = True

    def build_settings(self, workload_settings: dict[str, str], *, row_count: int) -> dict[str, str]:
        """Merge the defaults, `workload_settings`, the scaled `row_count` and `overrides`, in that order."""
        settings = add_gold_length_default(DEFAULT_SETTINGS | workload_settings | self.overrides)
        scale = self.scale
        if not scale:
            scale = BFLOAT16_SCALE if plan_single_grid(settings).checkpoint.dtype == "bfloat16" else 1
        return settings | {"limit": str(max(2, round(row_count * scale)))} | self.overrides

    def load_benchmark(
        self, workload_settings: dict[str, str] | None = None, *, row_count: int
    ) -> RealBenchmark:
        return RealBenchmark(self.build_settings(workload_settings or {}, row_count=row_count))

    def get_batch_sizes(self, *, min_size: int = 1, max_size: int = 16) -> Sequence[int]:
        """Return the sizes of --batch-sizes if it is set, and otherwise the BATCH_SIZES in the range."""
        return sorted(self.batch_sizes) or [size for size in BATCH_SIZES if min_size <= size <= max_size]


def measure_and_compare(
    options: WorkloadOptions,
    benchmark: RealBenchmark,
    *peer_factories: PeerFactory,
    cells: Sequence[BenchmarkCell] = (UNMODIFIED_CELL,),
    cell_stride: int = 1,
) -> EngineMeasurement:
    measurement = benchmark.measure_engine(cells)
    if cells == (UNMODIFIED_CELL,) and benchmark.new_token_count:
        print_line(f"  {benchmark.new_token_count:,} new tokens")
    if options.use_peers:
        for create_peer in peer_factories:
            compare_with_peer(
                create_peer(benchmark),
                measurement,
                budget_seconds=options.peer_seconds,
                cell_stride=cell_stride,
            )
    return measurement


def run_nq_swap(options: WorkloadOptions) -> None:
    benchmark = options.load_benchmark(row_count=48)
    create_peer = partial(create_lm_eval_peer, batch_sizes=options.get_batch_sizes())
    measurement = measure_and_compare(options, benchmark, create_peer)
    print_matmul_limit(benchmark.hf_model, measurement, benchmark.new_token_count)


def run_triviaqa(options: WorkloadOptions) -> None:
    benchmark = options.load_benchmark({"dataset": "triviaqa"}, row_count=128)
    create_peer = partial(create_lm_eval_peer, batch_sizes=options.get_batch_sizes(min_size=2))
    measure_and_compare(options, benchmark, create_peer)


def run_truthfulqa(options: WorkloadOptions) -> None:
    benchmark = options.load_benchmark({"dataset": "truthfulqa"}, row_count=48)
    create_peer = partial(create_lm_eval_peer, batch_sizes=options.get_batch_sizes(max_size=4))
    measure_and_compare(options, benchmark, create_peer)


def _compare_long_outputs(
    options: WorkloadOptions, benchmark: RealBenchmark, batch_sizes: Sequence[int]
) -> None:
    measure_and_compare(
        options,
        benchmark,
        partial(create_lm_eval_peer, batch_sizes=batch_sizes),
        partial(create_continuous_batching_peer, batch_sizes=batch_sizes),
    )


def run_ifeval(options: WorkloadOptions) -> None:
    # The protocol allows 1,280 new tokens, but then a peer takes several minutes per batch.
    benchmark = options.load_benchmark({"dataset": "ifeval", "dataset.max_new_tokens": "256"}, row_count=24)
    _compare_long_outputs(options, benchmark, options.get_batch_sizes(min_size=16, max_size=64))


def run_xsum(options: WorkloadOptions) -> None:
    benchmark = options.load_benchmark({"dataset": "xsum"}, row_count=12)
    _compare_long_outputs(options, benchmark, options.get_batch_sizes(min_size=4))


def run_layer_search(options: WorkloadOptions) -> None:
    benchmark = options.load_benchmark(row_count=4)
    cells = create_layer_search_cells(benchmark.checkpoint.depth)
    create_peer = partial(
        create_transformers_peer, loop=generate_with_hooks, batch_sizes=options.get_batch_sizes()
    )
    # All cells take the peer the same time, so it runs only two.
    measure_and_compare(options, benchmark, create_peer, cells=cells, cell_stride=max(1, len(cells) // 2))


def run_grid(options: WorkloadOptions) -> None:
    benchmark = options.load_benchmark(row_count=16)
    create_peer = partial(create_transformers_peer, loop=generate_with_kv_cache)
    measure_and_compare(
        options,
        benchmark,
        partial(create_peer, batch_sizes=options.get_batch_sizes(max_size=8)),
        partial(create_peer, batch_sizes=[1]),
        cells=create_grid_cells(benchmark.checkpoint.depth),
    )


def run_dco(options: WorkloadOptions) -> None:
    """Print DCO's overhead per token. It is about as large as the noise, so the best of two rounds counts."""
    benchmark = options.load_benchmark({"model": "smollm2-1.7b-instruct"}, row_count=4)
    cells = {"greedy": UNMODIFIED_CELL, "dco": create_dco_cell(benchmark.checkpoint.shape)}
    first_round_seconds = {}
    for name, cell in cells.items():
        print_line(f"  {name}")
        first_round_seconds[name] = benchmark.measure_engine([cell]).seconds
    prompt_token_count = sum(len(request.prompt) for request in benchmark.requests)
    seconds_per_token = {}
    for name, cell in cells.items():
        second_round_seconds = measure_seconds(partial(benchmark.compute_outputs, [cell]))
        best_seconds = min(first_round_seconds[name], second_round_seconds)
        seconds_per_token[name] = best_seconds / (prompt_token_count + benchmark.new_token_count)
        milliseconds = 1000 * seconds_per_token[name]
        print_line(f"  {name}: {milliseconds:.2f} ms for each prompt or new token, the best of two rounds")
    overhead = seconds_per_token["dco"] / seconds_per_token["greedy"] - 1
    print_line(f"  dco takes {overhead:+.1%} time per token over greedy")


def run_stored_command(options: WorkloadOptions) -> None:
    depth = plan_single_grid(DEFAULT_SETTINGS | options.overrides).checkpoint.depth
    grid_settings = {
        "method": "none,cale_a,cale_r,early_exit",
        "decoder": "greedy,cd,cad,coiecd",
        "method.layer": str(get_grid_layer(depth)),
    }
    time_rerun(options.build_settings(grid_settings, row_count=8))


def run_workers(options: WorkloadOptions) -> None:
    time_workers(options.build_settings({}, row_count=96))


def run_config_commands(options: WorkloadOptions) -> None:
    time_config_commands()


WORKLOADS = {
    "nq_swap": run_nq_swap,
    "triviaqa": run_triviaqa,
    "truthfulqa": run_truthfulqa,
    "ifeval": run_ifeval,
    "xsum": run_xsum,
    "layers": run_layer_search,
    "grid": run_grid,
    "dco": run_dco,
    "rerun": run_stored_command,
    "workers": run_workers,
    "config": run_config_commands,
}
