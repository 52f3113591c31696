"""`cale-bench figure=NAME`: prints each figure's caption and file paths when it is complete."""

from cale_bench.cli.arguments import Arguments
from cale_bench.cli.commands.common import print_config
from cale_bench.config.composer import Composer
from cale_bench.figures.build import build_figure_grids, plan_figures, run_figure_plans


def run_figure_command(arguments: Arguments, composer: Composer) -> None:
    figures = build_figure_grids(composer)
    if arguments.show_config:
        print_config(arguments, [grid for figure in figures for grid in figure.grids])
        return
    for result in run_figure_plans(composer, plan_figures(figures)):
        print(result.chart.caption, *result.paths, sep="\n", end="\n\n", flush=True)
