"""`cale-bench table=NAME`: prints each table as Markdown when it is complete."""

from cale_bench.cli.arguments import Arguments
from cale_bench.cli.commands.common import print_config
from cale_bench.cli.commands.dry_run import print_work_estimate
from cale_bench.config.composer import Composer
from cale_bench.report.formats.render import render_report
from cale_bench.tables.build import list_grid_plans, plan_tables, run_table_plans
from cale_bench.tables.expansion import build_table_grids
from cale_bench.utils.progress import log_status


def run_table_command(arguments: Arguments, composer: Composer) -> None:
    tables = build_table_grids(composer)
    grids = [grid for table in tables for grid in table.grids]
    if arguments.show_config:
        print_config(arguments, grids)
        return
    table_plans = plan_tables(tables)
    if grids[0].command.dry_run:
        print_work_estimate(list_grid_plans(table_plans))
        return
    for result in run_table_plans(composer, table_plans):
        print(render_report("md", [result.table]), flush=True)
        suffixes = ",".join(path.suffix.removeprefix(".") for path in result.paths)
        log_status(f"Wrote {result.paths[0].with_suffix('')}.{{{suffixes}}}")
