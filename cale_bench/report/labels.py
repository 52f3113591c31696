"""Formats the settings, fit results and statistics of a run as text."""

from typing import Any

from cale_bench.metrics.text import get_gain_sign
from cale_bench.report.published import PublishedValue
from cale_bench.report.statistics import Estimate
from cale_bench.store.run import Run
from cale_bench.store.schema import FitRecord, SearchRecord
from cale_bench.utils.hashing import compute_digest
from cale_bench.utils.number_format import format_number

MAX_TEXT_VALUE_LENGTH = 40  # in characters
TIE_NOTE = "All trials tie, so the choice is arbitrary: use more validation rows or another fit.metric."


def format_key_value_pairs(settings: dict[str, Any]) -> list[str]:
    return [
        f"{key}={format_number(value)}" if isinstance(value, float) else f"{key}={value}"
        for key, value in settings.items()
    ]


def format_changed_settings(run: Run, *groups: str) -> str:
    """Return the non-default settings of `run` in `groups` (such as "method") as KEY=VALUE pairs."""
    settings = {
        key: _truncate_long_text(value)
        for key, value in run.record.changed.items()
        if _get_display_group(key) in groups and not key.endswith(".amateur")
    }
    return " ".join(format_key_value_pairs(settings))


def _get_display_group(key: str) -> str:
    # Like a method, the prompt distinguishes the runs of one comparison.
    return "method" if key == "dataset.prompt" else key.partition(".")[0]


def _truncate_long_text(value: Any) -> Any:
    """Shorten long text, such as a template, to a prefix. A digest distinguishes equal prefixes."""
    if isinstance(value, str) and len(value) > MAX_TEXT_VALUE_LENGTH and len(value.split()) > 1:
        prefix = " ".join(value.split())[:MAX_TEXT_VALUE_LENGTH]
        return f'"{prefix}..." ({compute_digest(value)[:6]})'
    return value


def format_cell_settings(run: Run) -> str:
    """Return "OVERRIDES -> SELECTED": the non-default settings, then the values that the fit selected."""
    fit = run.record.fit
    selected_text = "cross-fitted" if fit.folds else _format_selected_settings(fit)
    overrides_text = format_changed_settings(run, "method", "decoder", "fit")
    if amateur := run.record.config.decoder.get("amateur"):
        overrides_text = f"{overrides_text} amateur={amateur}".strip()
    return " -> ".join(filter(None, [overrides_text, selected_text]))


def _format_selected_settings(fit: FitRecord) -> str:
    return " ".join(format_key_value_pairs(fit.selected_settings))


def beats_baseline(search: SearchRecord) -> bool:
    return get_gain_sign(search.metric) * (search.score - search.baseline) > 0


def is_tied(search: SearchRecord) -> bool:
    """Return whether `search` had several trials, which all have the same score."""
    return search.trials > 1 and len({trial.score for trial in search.curve or ()}) == 1


def format_fit_notes(run: Run) -> list[str]:
    """Return, for each fold, the notes of its fitted components and a summary of its search."""
    record = run.record
    folds = record.fit.folds or [record.fit]
    notes = []
    for fold_number, fold in enumerate(folds, 1):
        fold_suffix = f", fold {fold_number}" if len(folds) > 1 else ""
        for group, component_record in (fold.learned or {}).items():
            if "note" in component_record:
                name = record.method + fold_suffix if group == "method" else record.decoder
                notes.append(f"{name}: {component_record['note']}.")
        if fold.search:
            name = f"{record.method}+{fold.search.decoder}" if fold.search.decoder else record.method
            notes.append(f"{name}{fold_suffix}: {_format_search_summary(fold, fold.search)}")
    return notes


def _format_search_summary(fit: FitRecord, search: SearchRecord) -> str:
    selection_text = "by KL, with" if search.kl else "from"
    trial_noun = "trials" if search.trials > 1 else "trial"
    row_count = len(fit.ids or ())
    gain = search.score - search.baseline
    sentences = [
        f"{_format_selected_settings(fit)} chosen {selection_text} {search.trials} {trial_noun} "
        f"on {row_count} {search.dataset} validation rows; "
        f"{search.metric} {search.score:.2f} against {search.baseline:.2f} unmodified ({gain:+.2f})."
    ]
    if not beats_baseline(search):
        sentences.append("No trial beat the baseline.")
    if is_tied(search):
        sentences.append(TIE_NOTE)
    return " ".join(sentences)


def format_published_value(published: PublishedValue | None) -> str:
    if published is None:
        return ""
    text = f"{published.value:.2f}"
    return f"{text} ({published.caveat})" if published.caveat else text


def format_p_value(p_value: float | None) -> str:
    if p_value is None:
        return ""
    if p_value < 0.001:  # approximately the resolution of the resampling
        return "<0.001"
    return f"{p_value:.3f}"


def format_interval(estimate: Estimate | None, format_spec: str) -> str:
    if estimate is None or estimate.low is None:
        return ""
    return f"[{estimate.low:{format_spec}}, {estimate.high:{format_spec}}]"
