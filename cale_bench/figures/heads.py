"""The `dco_heads` figure: the orthogonality that DCO measures in each attention head, and the head's gate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cale_bench.engine.jobs import Job, Stream, Tokens
from cale_bench.figures.base import (
    EMPTY_SUBSET_NOTE,
    Figure,
    FigureInput,
    build_caption,
    format_label,
    get_requested_searches,
    iterate_figure_inputs,
    require_method_type,
)
from cale_bench.figures.plotting.chart import Axis, Chart, HeadHeatmap, MathText, Panel, Plot, Point, Series
from cale_bench.methods.dco import DCO
from cale_bench.runner.fitting.search import SearchSpace
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.variant import GREEDY_DECODER, Variant
from cale_bench.tasks.base import Row, Task

if TYPE_CHECKING:
    from torch import Tensor

    from cale_bench.runner.inference import InferenceRunner
    from cale_bench.runner.prompts import EncodedPrompt

HISTOGRAM_BIN_COUNT = 50
RHO_AXIS = Axis("rho", MathText(r"Orthogonality $\rho$"))
PERCENTAGE_AXIS = Axis("share", "Head outputs (%)")
GATE_AXIS = Axis("gate", MathText(r"Mean gate $\lambda$"))
HeadMeasurement = list[list[list[float]]]  # [layers, 2, heads]: rho, then the gate lambda


@dataclass(frozen=True, kw_only=True)
class Heads(Figure):
    """A histogram of rho and a heatmap of the mean gates, for each input and DCO setting."""

    def validate_plans(self, plans: list[GridPlan]) -> None:
        super().validate_plans(plans)
        require_method_type(plans, DCO, "dco")

    def build_chart(self, plans: list[GridPlan]) -> Chart:
        panel_rows = []
        summaries = []
        for figure_input in iterate_figure_inputs(plans):
            for search in get_requested_searches(figure_input.plan):
                panels, summary = _build_panels(figure_input, search)
                panel_rows.append(panels)
                summaries.append(summary)
        description = (
            "DCO at the last prompt token, which predicts the answer's first, with DCO acting at every "
            "position. Left: the distribution of rho, the share of a head's output that is orthogonal to the "
            "block's input, over rows, layers and heads. Right: each head's mean gate lambda; 1 keeps the "
            "orthogonal part, and 0 removes it."
        )
        return Chart(panel_rows, build_caption(description, summaries, plans))


def _build_panels(figure_input: FigureInput, search: SearchSpace) -> tuple[list[Panel], str]:
    """Return the histogram and the heatmap of one method, and their summary for the caption."""
    method = search.methods[0]
    assert isinstance(method, DCO) and method.start is not None and method.end is not None
    input_name = figure_input.name
    rows = figure_input.rows
    method_label = format_label(search.cell.method)
    summary = f"{input_name}, {method_label}: {figure_input.describe_rows()}"
    if not rows:
        return [Plot(input_name, RHO_AXIS, PERCENTAGE_AXIS, [], notes=[EMPTY_SUBSET_NOTE])], f"{summary}."

    cache_names = {method: f"heads-{Variant(method, GREEDY_DECODER).cache_key}"}
    measurements = figure_input.measurement_cache.get_measurements(cache_names, rows, _measure_heads)[method]
    rho, gate = np.moveaxis(np.array(measurements), 2, 0)  # both [rows, layers, heads]
    bars = Series(input_name, method_label, _compute_histogram(rho), len(rows), line_style="bars")
    histogram = Plot(f"Orthogonality: {input_name}", RHO_AXIS, PERCENTAGE_AXIS, [bars])
    heatmap = HeadHeatmap(
        title=f"Gate: {input_name}",
        value_axis=GATE_AXIS,
        input_name=input_name,
        first_layer=method.start,
        values=gate.mean(0).tolist(),
        row_count=len(rows),
    )
    summary += (
        f"; beta={method.beta:g}, tau={method.tau:g}, layers {method.start}-{method.end - 1}; "
        f"median rho {np.median(rho):.4f}, mean gate {gate.mean():.3f}."
    )
    return [histogram, heatmap], summary


def _compute_histogram(rho: NDArray[np.float64]) -> list[Point]:
    """Return the percentage of `rho` in each bin. The bins span at least the range 0.99 to 1."""
    counts, edges = np.histogram(rho, HISTOGRAM_BIN_COUNT, (min(rho.min(), 0.99), max(rho.max(), 1)))
    return [
        Point((left + right) / 2, 100 * count / rho.size, x_low=left, x_high=right)
        for count, (left, right) in zip(counts.tolist(), pairwise(edges.tolist()), strict=True)
    ]


def _measure_heads(
    runner: InferenceRunner, task: Task, methods_by_row: Mapping[Row, Sequence[DCO]]
) -> Iterator[tuple[Row, DCO, HeadMeasurement]]:
    """Yield rho and the gate of each head at the last prompt token.

    Each row has a separate edit, so the last token that its hooks receive is that row's last token.
    """
    latest_values: dict[tuple[Row, DCO], dict[int, list[list[float]]]] = {}

    def create_jobs(
        method: DCO, prompt: EncodedPrompt, tokens: Tokens, no_context_tokens: Tokens
    ) -> list[Job]:
        def record_gates(block: int, rho: Tensor, gate: Tensor) -> None:  # both [tokens, heads]
            latest_values.setdefault((prompt.row, method), {})[block] = [rho[-1].tolist(), gate[-1].tolist()]

        stream = Stream(tokens, (method.edit(runner.model, record_gates),))
        return [Job((stream,), GREEDY_DECODER.scores, name=f"row {prompt.row.id}")]

    for row, prompt, method, _ in runner.run_jobs(
        task, methods_by_row, create_jobs, "Reading DCO's gates", include_no_context=False
    ):
        yield row, method, list(latest_values.pop((prompt.row, method)).values())
