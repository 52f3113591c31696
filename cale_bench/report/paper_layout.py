"""Arranges the entries of a paper table into sections, rows and columns."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from cale_bench.report.formatted_table import TableColumn, TableEntry, TableSection
from cale_bench.store.table_manifest import TablePosition

EntriesByRow = dict[str, dict[TableColumn, TableEntry]]  # by row label, then by column


@dataclass
class _ModelRows:
    """The rows of one model, or of all models if each has separate columns."""

    entries_by_section: dict[str, EntriesByRow] = field(default_factory=dict)
    sample_counts: dict[TableColumn, int] = field(default_factory=dict)


def arrange_entries(
    entries: Sequence[tuple[TablePosition, TableEntry]],
    sample_counts: Mapping[TablePosition, int],
    *,
    models_across: bool,
) -> tuple[list[TableColumn], list[TableSection]]:
    """Return the columns and sections of a table. The first column contains the row labels.

    With `models_across`, each model has separate columns; otherwise it has separate sections. If any
    of a model's positions is in `sample_counts`, a row labelled "n" follows its sections.
    """
    columns: dict[TableColumn, None] = {}  # an ordered set
    rows_by_model: dict[str, _ModelRows] = defaultdict(_ModelRows)
    for position, entry in entries:
        group = f"{position.model} {position.group}" if models_across else position.group
        column = TableColumn(position.column, group.strip())
        columns[column] = None
        model_rows = rows_by_model["" if models_across else position.model]
        entries_by_row = model_rows.entries_by_section.setdefault(position.section, {})
        entries_by_row.setdefault(position.row, {})[column] = entry
        if position in sample_counts:
            model_rows.sample_counts[column] = sample_counts[position]

    def build_row(label: str, entries_by_column: dict[TableColumn, TableEntry]) -> list[TableEntry]:
        return [TableEntry(label), *(entries_by_column.get(column, TableEntry("")) for column in columns)]

    sections = []
    for model, model_rows in rows_by_model.items():
        for section_label, entries_by_row in model_rows.entries_by_section.items():
            heading = ", ".join(filter(None, [model, section_label]))
            rows = [build_row(label, row_entries) for label, row_entries in entries_by_row.items()]
            sections.append(TableSection(heading, rows))
        if model_rows.sample_counts:
            counts = {column: TableEntry(f"{count:,}") for column, count in model_rows.sample_counts.items()}
            sections.append(TableSection("", [build_row("n", counts)]))
    return [TableColumn("", is_numeric=False), *columns], sections


def merge_metric_columns(positions: Sequence[TablePosition]) -> list[TablePosition]:
    """Keep one position per run in each row and column group, for a table of costs.

    The cost of a run does not depend on the metric. If a group has one run, its label becomes the column's.
    """
    first_positions: dict[tuple[tuple[str, ...], str], TablePosition] = {}
    for position in positions:
        group_key = position.model, position.section, position.row, position.group
        first_positions.setdefault((group_key, position.run), position)
    run_counts = Counter(group_key for group_key, _ in first_positions)
    return [
        replace(position, group="", column=position.group)
        if position.group and run_counts[group_key] == 1
        else position
        for (group_key, _), position in first_positions.items()
    ]
