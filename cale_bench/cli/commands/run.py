"""`cale-bench` with no command name: runs a grid, a table or a figure for each experiment."""

from cale_bench.cli.arguments import Arguments
from cale_bench.cli.commands.common import print_config, resolve_command_type
from cale_bench.config.composer import Composer
from cale_bench.config.experiments import create_composers, enter_input_directory
from cale_bench.config.grids import merge_grids


def run_experiments(arguments: Arguments) -> None:
    """Run each experiment. Plain runs are merged into shared grids unless their snapshots differ."""
    composers = create_composers(arguments.overrides, arguments.search_path)
    can_merge_grids = all(
        resolve_command_type(composer) == "run" and composer.snapshot is composers[0].snapshot
        for composer in composers
    )
    if can_merge_grids:
        with enter_input_directory(composers[0]):
            _run_grids(arguments, composers)
        return
    for composer in composers:
        with enter_input_directory(composer):
            _run_experiment(arguments, composer)


def _run_experiment(arguments: Arguments, composer: Composer) -> None:
    command_type = resolve_command_type(composer)
    if command_type == "table":
        from cale_bench.cli.commands.table import run_table_command

        run_table_command(arguments, composer)
    elif command_type == "figure":
        from cale_bench.cli.commands.figure import run_figure_command

        run_figure_command(arguments, composer)
    else:
        _run_grids(arguments, [composer])


def _run_grids(arguments: Arguments, composers: list[Composer]) -> None:
    grids = merge_grids((composer, composer.overrides) for composer in composers)
    if arguments.show_config:
        print_config(arguments, grids)
        return

    # Imported here, so that `--cfg job` does not load the runner.
    from cale_bench.cli.commands.dry_run import print_work_estimate
    from cale_bench.cluster.dispatch import run_tables
    from cale_bench.config.output_names import write_and_log_snapshot
    from cale_bench.runner.pipeline import plan_grids

    is_dry_run = grids[0].command.dry_run
    plans = plan_grids(grids, dry_run=is_dry_run)
    if is_dry_run:
        print_work_estimate(plans)
        return
    write_and_log_snapshot(composers, plans)
    for runs in run_tables(plans):
        from cale_bench.report.comparison import compare_runs
        from cale_bench.report.formats.render import render_report

        print(render_report("md", comparisons=compare_runs(runs, grids[0].settings.against)), flush=True)
