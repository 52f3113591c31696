"""Draws a chart with matplotlib, and renders it as PNG and PDF."""

from io import BytesIO
from math import ceil, sqrt
from textwrap import fill
from typing import Any

from matplotlib import colormaps, rc_context, rcParamsDefault
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpec
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from cale_bench.figures.plotting.chart import Chart, HeadHeatmap, MathText, Panel, Plot, Point, Series

# Okabe and Ito's palette, without its yellow, which has low contrast on white.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^Dvph<>"  # these identify a series independently of its color
MAX_MARKERS_PER_LINE = 16
GRAY = "#555555"
PANEL_WIDTH = 3.6  # inches
PANEL_HEIGHT = 2.9  # inches
LEGEND_LINE_HEIGHT = 0.175  # inches
CHARACTERS_PER_INCH = 14
OFF_SCALE_X = 1.06  # the x of a point whose x is undefined, as a fraction of the axes' width
RC_PARAMS: dict[Any, Any] = {key: value for key, value in rcParamsDefault.items() if key != "backend"} | {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "legend.fontsize": 8,
    "legend.frameon": False,
    "legend.handlelength": 2.6,  # long enough to show dashes beside a marker
    "lines.linewidth": 1.4,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # TrueType: publishers reject Type 3 fonts
    "savefig.dpi": 200,
    "text.parse_math": False,
}
LegendEntry = tuple[Artist, str]  # a handle and its label


def render_images(chart: Chart) -> dict[str, bytes]:
    """Return the image files by suffix. They contain no timestamp, so equal charts give equal bytes."""
    images = {}
    with rc_context(RC_PARAMS):
        figure = draw_chart(chart)
        for suffix, metadata in ("png", None), ("pdf", {"CreationDate": None}):
            buffer = BytesIO()
            figure.savefig(buffer, format=suffix, metadata=metadata)
            images[suffix] = buffer.getvalue()
    return images


def draw_chart(chart: Chart) -> Figure:
    """Draw the panels on a grid whose even rows contain the panels and whose odd rows their legends."""
    row_count = len(chart.panel_rows)
    column_count = max(map(len, chart.panel_rows))
    scale = 1.4 if column_count == 1 else 1
    panel_width = scale * PANEL_WIDTH
    layout_engine = ConstrainedLayoutEngine(w_pad=0.08)
    figure = Figure(layout=layout_engine)
    grid = figure.add_gridspec(2 * row_count, column_count)
    titles = iter(_format_panel_titles(chart))
    heights = []
    for row_index, panels in enumerate(chart.panel_rows):
        row_axes = [figure.add_subplot(grid[2 * row_index, column]) for column in range(len(panels))]
        legends = [
            _draw_panel(axes, panel, next(titles), panel_width)
            for axes, panel in zip(row_axes, panels, strict=True)
        ]
        _synchronize_y_limits(row_axes, panels)
        legend_line_count = _draw_row_legends(figure, grid, 2 * row_index + 1, legends, panel_width)
        heights += [sqrt(scale) * PANEL_HEIGHT - 0.7, LEGEND_LINE_HEIGHT * legend_line_count + 0.01]
    grid.set_height_ratios(heights)
    figure.set_size_inches(panel_width * column_count, sum(heights) + 0.8 * row_count)
    layout_engine.execute(figure)
    figure.set_layout_engine(None)  # otherwise savefig computes the layout again for each format
    return figure


def _format_panel_titles(chart: Chart) -> list[str]:
    labeled_panels = chart.get_labeled_panels()
    if len(labeled_panels) == 1:
        return [panel.title for _, panel in labeled_panels]
    return [f"({label}) {panel.title}" for label, panel in labeled_panels]


def _draw_panel(axes: Axes, panel: Panel, title: str, width: float) -> list[LegendEntry]:
    """Return the legend entries of `panel`. `width` is in inches."""
    axes.set_title(_wrap_text(title, width - 0.7))
    if isinstance(panel, Plot):
        return _draw_plot(axes, panel, width)
    _draw_head_heatmap(axes, panel)
    return []


def _draw_plot(axes: Axes, plot: Plot, width: float) -> list[LegendEntry]:
    x_label = plot.x_axis.label
    y_label = plot.y_axis.label
    axes.set_xlabel(_wrap_text(x_label, width - 0.7), parse_math=isinstance(x_label, MathText))
    axes.set_ylabel(_wrap_text(y_label, PANEL_HEIGHT - 0.4), parse_math=isinstance(y_label, MathText))
    if not plot.series:
        text = "\n".join(_wrap_text(note, width - 1) for note in plot.notes)
        axes.text(0.5, 0.5, text, ha="center", va="center", color=GRAY, transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return []
    axes.grid()
    if all(isinstance(point.x, int) for series in plot.series for point in series.points):
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    if plot.series[0].line_style == "cross":
        axes.axhline(0, color=GRAY, linewidth=0.8)
        axes.axvline(0, color=GRAY, linewidth=0.8)
    if plot.y_axis.limits:
        axes.set_ylim(plot.y_axis.limits)
    is_input_in_title = all(plot.title.endswith(f": {series.input_name}") for series in plot.series)
    entries = []
    for series in plot.series:
        handle = _draw_series(axes, series, _get_color(plot, series))
        entries.append((handle, _format_legend_label(series, is_input_in_title)))
    return entries + [(Line2D([], [], linestyle=""), note) for note in plot.notes]


def _get_color(plot: Plot, series: Series) -> Any:
    if not plot.uses_sequential_colormap:
        return COLORS[series.style_index % len(COLORS)]
    max_style_index = max(1, *(plot_series.style_index for plot_series in plot.series))
    return colormaps["viridis"](0.88 * series.style_index / max_style_index)


def _draw_series(axes: Axes, series: Series, color: Any) -> Artist:
    """Return the legend handle of `series`."""
    x, y, low, high, x_low, x_high = (
        [getattr(point, name) for point in series.points]
        for name in ("x", "y", "low", "high", "x_low", "x_high")
    )
    style: dict[str, Any] = {"color": color, "marker": MARKERS[series.style_index % len(MARKERS)]}
    if series.line_style == "bars":
        return axes.stairs(y, [x_low[0], *x_high], fill=True, color=color)
    if series.line_style == "baseline":
        return axes.axhline(y[0], color="black", linestyle=":", zorder=3)
    if series.line_style == "chosen":
        return axes.plot(x, y, "*", color=color, markersize=12, markeredgecolor="white", zorder=4)[0]
    if series.line_style == "cross":
        return _draw_error_bars(axes, series.points[0], style)
    if None not in low:
        axes.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)
    (line,) = axes.plot(
        x,
        y,
        linestyle=series.line_style,
        markerfacecolor="white" if series.line_style == "dashed" else color,
        markevery=ceil(len(x) / MAX_MARKERS_PER_LINE),
        **style,
    )
    return line


def _draw_error_bars(axes: Axes, point: Point, style: dict[str, Any]) -> Artist:
    """Draw `point` and its intervals. The marker is unfilled, so that overlapping points stay visible.

    If `point.x` is None, draw a horizontal line, with the marker and the interval to the right of the axes.
    """
    bar_style = {"color": style["color"], "linewidth": 0.9, "alpha": 0.5, "clip_on": False}
    marker_style: dict[str, Any] = style | {
        "markersize": 7,
        "markerfacecolor": "none",
        "markeredgewidth": 1.3,
        "zorder": 4,
    }
    x = OFF_SCALE_X if point.x is None else point.x
    transform = axes.get_yaxis_transform() if point.x is None else axes.transData
    if point.low is not None and point.high is not None:
        axes.plot([x, x], [point.low, point.high], transform=transform, **bar_style)
    if point.x_low is not None and point.x_high is not None:
        axes.plot([point.x_low, point.x_high], [point.y, point.y], **bar_style)
    if point.x is None:
        return axes.axhline(point.y, xmax=x, linestyle=":", markevery=[1], clip_on=False, **marker_style)
    return axes.plot(x, point.y, linestyle="", **marker_style)[0]


def _format_legend_label(series: Series, is_input_in_title: bool) -> str:
    names = [series.name] if is_input_in_title else [series.input_name, series.name]
    label = ", ".join(filter(None, names))
    return f"{label} ({series.legend_note})" if series.legend_note else label


def _draw_head_heatmap(axes: Axes, heatmap: HeadHeatmap) -> None:
    layer_count = len(heatmap.values)
    head_count = len(heatmap.values[0])
    head_edges = [head - 0.5 for head in range(head_count + 1)]
    layer_edges = [heatmap.first_layer + offset - 0.5 for offset in range(layer_count + 1)]
    mesh = axes.pcolormesh(head_edges, layer_edges, heatmap.values, cmap="Blues_r", vmin=0, vmax=1)
    axes.set(xlabel="Head", ylabel="Layer")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.figure.colorbar(mesh, ax=axes).set_label(heatmap.value_axis.label, parse_math=True)


def _synchronize_y_limits(row_axes: list[Axes], panels: list[Panel]) -> None:
    """If all nonempty plots of a row show the same quantity, give them the same limits for comparison."""
    plots = [
        (axes, panel)
        for axes, panel in zip(row_axes, panels, strict=True)
        if isinstance(panel, Plot) and panel.series
    ]
    if len({plot.y_axis for _, plot in plots}) == 1:
        limits = [limit for axes, _ in plots for limit in axes.get_ylim()]
        for axes, _ in plots:
            axes.set_ylim(min(limits), max(limits))


def _draw_row_legends(
    figure: Figure, grid: GridSpec, grid_row: int, legends: list[list[LegendEntry]], panel_width: float
) -> int:
    """Draw one legend per panel, or one shared legend if their labels are equal. Return the line count."""
    distinct_labels = {tuple(label for _, label in entries) for entries in legends}
    if len(distinct_labels) == 1:
        return _draw_legend(figure.add_subplot(grid[grid_row, :]), legends[0], panel_width * grid.ncols)
    line_counts = []
    for column, entries in enumerate(legends):
        line_counts.append(_draw_legend(figure.add_subplot(grid[grid_row, column]), entries, panel_width))
    return max(line_counts)


def _draw_legend(axes: Axes, entries: list[LegendEntry], width: float) -> int:
    """Draw a legend on the empty `axes`, and return its height in lines of text."""
    axes.set_axis_off()
    if not entries:
        return 0
    labels = [_wrap_text(label, width - 0.9) for _, label in entries]
    max_line_length = max(len(line) for label in labels for line in label.split("\n"))
    column_width = max_line_length / CHARACTERS_PER_INCH + 0.45
    column_count = max(1, min(len(labels), int((width - 0.4) / column_width)))
    # The labels are set afterwards, because matplotlib drops those that start with an underscore.
    legend = axes.legend(
        [handle for handle, _ in entries],
        ["label"] * len(labels),
        loc="upper center",
        ncols=column_count,
        borderaxespad=0,
        borderpad=0,
        columnspacing=1.2,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    legend.set_in_layout(False)
    return ceil(len(labels) / column_count) + sum(label.count("\n") for label in labels)


def _wrap_text(text: str, width: float) -> str:
    """Wrap `text` to approximately `width` inches. MathText is not wrapped."""
    if isinstance(text, MathText):
        return text
    return "\n".join(fill(line, int(width * CHARACTERS_PER_INCH)) for line in text.splitlines())
