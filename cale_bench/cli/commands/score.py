"""`cale-bench score`: scores stored outputs again, and prints their report."""

from cale_bench.api.rescoring import rescore_stored_runs
from cale_bench.cli.arguments import Arguments
from cale_bench.cli.commands.report import load_report_inputs, print_report


def run_score_command(arguments: Arguments) -> None:
    dataset_keys = [key for key in arguments.overrides if key.startswith("dataset.")]
    inputs = load_report_inputs(arguments, extra_keys=["data_dir", "device", *dataset_keys])
    scorer_manager = rescore_stored_runs(inputs.runs, inputs.composer, inputs.settings.run)
    print_report(inputs)
    scorer_manager.raise_failures()
