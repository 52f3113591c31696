"""Checks parity with the reference, runs cale-bench commands and times workloads, all on random weights.

It needs no network access. With only torch and transformers installed,
`PYTHONPATH=. python scripts/gpu_check.py` runs everything except the commands.
"""

import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from importlib.util import find_spec

import torch
import transformers
from speed.parity import check_multi_gpu_parity, check_parity
from speed.random_models import MODEL_CONFIGS
from speed.synthetic_workloads import WORKLOADS, SyntheticBenchmark
from speed.timing import free_memory, print_line, run_sections

from cale_bench.engine.devices.selection import select_default_dtype
from cale_bench.engine.engine import release_caches


def parse_options(arguments: list[str]) -> Namespace:
    section_names = ["parity", "spread", "commands", *WORKLOADS]
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODEL_CONFIGS, default=["llama3.1-8b", "gemma2-9b"])
    parser.add_argument("--workloads", nargs="+", choices=section_names, default=section_names)
    parser.add_argument(
        "--scale", type=float, default=1, help="multiplies the row counts and the peers' time budget"
    )
    parser.add_argument("--no-peers", action="store_true", help="do not time the transformers loops")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("no GPU is available to torch. On a CPU, use --device cpu --models tiny --scale 0.01.")
    return options


def check_commands_if_installed(benchmark: SyntheticBenchmark) -> None:
    if not find_spec("omegaconf"):
        print_line("  skipped: the commands need cale-bench's dependencies")
        return
    from speed.command_check import check_commands

    check_commands(benchmark.config, benchmark.device, benchmark.dtype, benchmark.scale)


def check_model(model_name: str, options: Namespace, dtype: torch.dtype) -> list[str]:
    """Run the sections that --workloads selects, and return the titles of those that failed."""
    config = MODEL_CONFIGS[model_name]
    benchmark = SyntheticBenchmark(
        config, options.device, scale=options.scale, use_peers=not options.no_peers, dtype=dtype
    )
    sections = {
        "parity": partial(check_parity, config, options.device),
        "spread": partial(check_multi_gpu_parity, config, options.device),
        "commands": partial(check_commands_if_installed, benchmark),
    }
    sections |= {name: partial(workload, benchmark) for name, workload in WORKLOADS.items()}
    return run_sections(
        {f"{model_name}: {name}": section for name, section in sections.items() if name in options.workloads}
    )


def main(arguments: list[str]) -> None:
    options = parse_options(arguments)
    transformers.logging.set_verbosity_error()
    dtype = getattr(torch, select_default_dtype(options.device))
    device_name = "cpu"
    if options.device != "cpu":
        torch.cuda.set_device(torch.device(options.device).index or 0)
        device_name = torch.cuda.get_device_name()
    print_line(
        f"{device_name}, torch {torch.__version__}, transformers {transformers.__version__}, timed in {dtype}"
    )
    print_line(
        "Random weights cause many near-ties, so fewer outputs are identical than with a trained model."
    )
    failed_sections = []
    for model_name in options.models:
        failed_sections += check_model(model_name, options, dtype)
        release_caches()
        free_memory()
    if failed_sections:
        sys.exit(f"\nfailed: {', '.join(failed_sections)}")


if __name__ == "__main__":
    main(sys.argv[1:])
