"""The format-independent representation of a table. Its text is unescaped; each renderer escapes it."""

from dataclasses import dataclass

from cale_bench.report.comparison import MetricResult

SIGNIFICANCE_MARKER = "†"  # follows a gain that is significant after Holm's correction


@dataclass(frozen=True)
class TableColumn:
    label: str
    group: str = ""  # a heading that spans the adjacent columns with the same group
    is_numeric: bool = True


@dataclass(frozen=True)
class TableEntry:
    text: str
    is_best: bool = False
    is_significant: bool = False
    annotation: str = ""  # shown in parentheses after the text
    result: MetricResult | None = None  # for a score, the details that the HTML report shows


@dataclass(frozen=True)
class TableSection:
    heading: str  # may be empty
    rows: list[list[TableEntry]]


@dataclass(frozen=True)
class FormattedTable:
    title: str
    columns: list[TableColumn]
    sections: list[TableSection]
    notes: list[str]
