"""Limits on the number of cells in a grid and of trials in a search."""

from cale_bench.utils.errors import BenchError

MAX_CELLS = 10_000
MAX_TRIALS = 10_000


def check_cell_count(cell_count: int) -> None:
    if cell_count > MAX_CELLS:
        raise BenchError(
            f"the grid has at least {cell_count:,} cells, and the limit is {MAX_CELLS:,}. "
            "Sweep over fewer values, or split the command."
        )


def check_trial_count(name: str, trial_count: int) -> None:
    if trial_count > MAX_TRIALS:
        raise BenchError(
            f"the search of {name} has at least {trial_count:,} trials, and the limit is {MAX_TRIALS:,}. "
            "List fewer values after tune:."
        )
