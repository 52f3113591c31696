"""The statistics, notes and settings that the HTML report shows above the samples of a score."""

from cale_bench.report.comparison import MetricResult, get_cell_name
from cale_bench.report.labels import (
    format_cell_settings,
    format_fit_notes,
    format_interval,
    format_p_value,
    format_published_value,
)
from cale_bench.store.run import Run

FLAG_LABELS = {"empty": "Empty", "length_limited": "At token limit", "truncated": "Context truncated"}


def format_run_label(run: Run) -> str:
    return f"{get_cell_name(run)} {format_cell_settings(run)}".strip()


def format_result_details(result: MetricResult) -> list[tuple[str, str, str]]:
    """Return (label, value, interval) for each available statistic. The interval may be empty."""
    score = result.score
    difference = result.difference
    details = []
    if score:
        details.append(
            (f"{result.metric}, 95% interval", f"{score.value:.2f}", format_interval(score, ".1f"))
        )
    if difference:
        label = "Paired difference (lower is better)" if result.gain_sign < 0 else "Paired difference"
        details.append((label, f"{difference.value:+.2f}", format_interval(difference, "+.1f")))
        details.append(("p, uncorrected", format_p_value(difference.p), ""))
    details.append(("n", f"{result.run.record.n:,}", ""))
    details.append(("Published", format_published_value(result.published), ""))
    for name, percentage in result.flag_percentages.items():
        if percentage:
            details.append((FLAG_LABELS[name], f"{percentage:.3g}%", ""))
    return [(label, value, interval) for label, value, interval in details if value]


def get_run_notes(run: Run) -> list[str]:
    return list(dict.fromkeys(format_fit_notes(run) + run.record.notes))


def get_run_settings(run: Run) -> dict[str, object]:
    """Return the settings that can affect a score. Omit `out` and `data_dir`, because reports are shared."""
    record = run.record
    config = record.config
    component_settings = {
        f"{group}.{key}": value
        for group in ("method", "decoder", "dataset", "model")
        for key, value in config.get_component_settings(group).items()
    }
    return component_settings | {
        "split": config.split,
        "seed": config.seed,
        "id": record.id,
        "created": record.created,
    }
