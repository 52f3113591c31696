"""`dry_run=true`: prints the remaining work of a command and an estimate of its time."""

from collections.abc import Sequence
from datetime import timedelta

from cale_bench.models.placeholders import TOKENIZER_REPOSITORY, PlaceholderFiles
from cale_bench.report.formats.markdown import render_markdown
from cale_bench.report.formatted_table import FormattedTable, TableColumn, TableEntry, TableSection
from cale_bench.runner.cache_status import get_cache_status
from cale_bench.runner.plan import GridPlan

TEXT_COLUMNS = ("model", "dataset")
NUMERIC_COLUMNS = ("rows", "cells", "stored", "token passes to fit", "to test", "time")
ESTIMATE_NOTES = [
    "A token pass is one token through every block. Every output is counted at its token limit.",
    "Times are rough: they come from one block with random weights, and leave out loading and scorers.",
    "They are for one worker on this machine, whatever workers= and cluster= say.",
]


def print_work_estimate(plans: Sequence[GridPlan]) -> None:
    """Print a Markdown table with one row for each plan, and a total."""
    from cale_bench.runner.dry_run.estimate import estimate_costs

    rows = []
    costs_by_plan = []
    for estimate in estimate_costs(list(map(get_cache_status, plans))):
        status = estimate.cache_status
        grid = status.plan.grid
        dataset_settings = [f"{key}={value}" for key, value in grid.dataset.overrides.items()]
        dataset_label = " ".join([grid.dataset.name, *dataset_settings])
        costs = [
            status.cell_count,
            status.cached_cell_count,
            estimate.fit_passes,
            estimate.test_passes,
            estimate.seconds,
        ]
        costs_by_plan.append(costs)
        rows.append([grid.model.name, dataset_label, f"{len(status.rows):,}", *_format_costs(costs)])
    total_costs = [sum(column) for column in zip(*costs_by_plan, strict=True)]
    rows.append(["total", "", "", *_format_costs(total_costs)])

    columns = [
        TableColumn(name, is_numeric=name in NUMERIC_COLUMNS) for name in (*TEXT_COLUMNS, *NUMERIC_COLUMNS)
    ]
    section = TableSection("", [list(map(TableEntry, row)) for row in rows])
    notes = ESTIMATE_NOTES + _describe_placeholders(plans)
    print(render_markdown([FormattedTable("Work left", columns, [section], notes)]))


def _format_costs(costs: list[float]) -> list[str]:
    """Format counts with thousands separators, and the last value, in seconds, as H:MM:SS."""
    *counts, seconds = costs
    return [*(f"{count:,.0f}" for count in counts), str(timedelta(seconds=round(seconds)))]


def _describe_placeholders(plans: Sequence[GridPlan]) -> list[str]:
    """Return a note on the models whose files are inaccessible, if there are any."""
    checkpoints = [
        checkpoint for plan in plans for checkpoint in (plan.checkpoint, *plan.amateur_checkpoints.values())
    ]
    names = [checkpoint.name for checkpoint in checkpoints if isinstance(checkpoint.files, PlaceholderFiles)]
    if not names:
        return []
    return [
        f"You have no access to {', '.join(dict.fromkeys(names))}. Their work is approximate: it comes from "
        f"their published sizes and the tokenizer of {TOKENIZER_REPOSITORY}, and counts nothing as stored."
    ]
