"""Compares the speed of cale-bench with lm-eval and transformers, on real models and datasets.

All implementations get the same prompts and dtype.
"""

import subprocess
import sys
from argparse import ArgumentParser, Namespace
from importlib.metadata import version

import torch
from speed.real_workloads import BFLOAT16_SCALE, PEER_BUDGET_SECONDS, WORKLOADS, WorkloadOptions
from speed.timing import print_line, time_section

from cale_bench.cli.arguments import parse_arguments
from cale_bench.utils.errors import BenchError


def parse_options(arguments: list[str]) -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "settings", nargs="*", metavar="KEY=VALUE", help="cale-bench settings, which must precede the options"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--scale",
        type=float,
        help=f"multiplies the row counts (default: 1 in float32, {BFLOAT16_SCALE} in bfloat16)",
    )
    parser.add_argument(
        "--peer-seconds",
        type=float,
        default=PEER_BUDGET_SECONDS,
        help="time budget of a peer; a longer time is extrapolated from some batches, and inf runs them all",
    )
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=(), help="sizes to try for the peers")
    parser.add_argument("--no-peers", action="store_true", help="do not time lm-eval and transformers")
    options = parser.parse_args(arguments)
    numbers = (*options.batch_sizes, options.peer_seconds, options.scale)
    if any(number is not None and number <= 0 for number in numbers):
        parser.error("--batch-sizes, --peer-seconds and --scale must be greater than 0.")
    return options


def run_workload(name: str, options: Namespace) -> None:
    workload_options = WorkloadOptions(
        overrides=parse_arguments(options.settings).overrides,
        scale=options.scale,
        peer_seconds=options.peer_seconds,
        batch_sizes=options.batch_sizes,
        use_peers=not options.no_peers,
    )
    with time_section(name):
        versions = ", ".join(
            f"{package} {version(package)}" for package in ("torch", "transformers", "lm-eval")
        )
        print_line(f"  {torch.get_num_threads()} threads, {versions}")
        WORKLOADS[name](workload_options)


def main(arguments: list[str]) -> None:
    options = parse_options(arguments)
    if len(options.workloads) == 1:
        run_workload(options.workloads[0], options)
        return
    # Each workload runs in a new process, so that the others do not affect its start-up time or peak memory.
    failed_workloads = []
    for name in options.workloads:
        process = subprocess.run([sys.executable, __file__, *arguments, "--workloads", name])
        if process.returncode:
            failed_workloads.append(name)
    if failed_workloads:
        sys.exit(f"\nfailed: {', '.join(failed_workloads)}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except BenchError as error:
        sys.exit(f"error: {error}")
