"""The data of a figure. The images and the CSV file are both rendered from it, so they always agree."""

from dataclasses import dataclass, field
from typing import Literal

CsvRecord = dict[str, object]


class MathText(str):
    """A label whose $...$ parts matplotlib parses as math. All other text is drawn literally."""


@dataclass(frozen=True)
class Point:
    """A data point. `low` and `high` bound the interval of `y`, and `x_low` and `x_high` that of `x`."""

    x: float | None  # None if it is undefined
    y: float
    low: float | None = None
    high: float | None = None
    x_low: float | None = None
    x_high: float | None = None
    extra_columns: CsvRecord = field(default_factory=dict)  # additional CSV columns


@dataclass(frozen=True)
class Series:
    input_name: str
    name: str  # distinguishes the series of one input
    points: list[Point]
    row_count: int  # the number of dataset rows that it was measured on
    line_style: Literal["solid", "dashed", "baseline", "chosen", "bars", "cross"] = "solid"
    style_index: int = 0  # selects the color and the marker
    legend_note: str = ""  # shown in parentheses after the legend label


@dataclass(frozen=True)
class Axis:
    column: str  # the name of the quantity in the CSV file
    label: str
    limits: tuple[float, float] | None = None  # None to use the range of the data


LAYER_AXIS = Axis("layer", "Layer")


@dataclass(frozen=True)
class Plot:
    title: str
    x_axis: Axis
    y_axis: Axis
    series: list[Series]
    notes: list[str] = field(default_factory=list)  # what could not be drawn, and why
    uses_sequential_colormap: bool = False  # whether `style_index` is ordinal instead of categorical

    def build_csv_records(self) -> list[CsvRecord]:
        x_column = self.x_axis.column
        point_records: list[CsvRecord] = [
            {
                "model": series.input_name,
                "series": series.name,
                "quantity": self.y_axis.column,
                "n": series.row_count,
                "value": point.y,
                "low": point.low,
                "high": point.high,
                x_column: point.x,
                f"{x_column}_low": point.x_low,
                f"{x_column}_high": point.x_high,
                **point.extra_columns,
            }
            for series in self.series
            for point in series.points
        ]
        return point_records + [{"note": note} for note in self.notes]


@dataclass(frozen=True)
class HeadHeatmap:
    """A value from 0 to 1 for each attention head of consecutive layers."""

    title: str
    value_axis: Axis
    input_name: str
    first_layer: int
    values: list[list[float]]  # [layers, heads]
    row_count: int

    def build_csv_records(self) -> list[CsvRecord]:
        return [
            {
                "model": self.input_name,
                "quantity": self.value_axis.column,
                "n": self.row_count,
                "value": value,
                "layer": layer,
                "head": head,
            }
            for layer, layer_values in enumerate(self.values, self.first_layer)
            for head, value in enumerate(layer_values)
        ]


Panel = Plot | HeadHeatmap


@dataclass(frozen=True)
class Chart:
    panel_rows: list[list[Panel]]
    caption: str

    def get_labeled_panels(self) -> list[tuple[str, Panel]]:
        """Return the panels in row-major order, with the labels a, b, ..., z, aa, bb, ..."""
        panels = [panel for row in self.panel_rows for panel in row]
        return [(chr(ord("a") + index % 26) * (1 + index // 26), panel) for index, panel in enumerate(panels)]
