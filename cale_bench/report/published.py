"""The values that the papers report, from published.csv. They are shown beside results, never as results."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# By layer selection mode, its name in the `selection` column
PUBLISHED_SELECTION_NAMES = {
    "supervised": "sup",
    "paper_sup": "sup",
    "unsupervised": "unsup",
    "paper_unsup": "unsup",
}
_KEY_COLUMNS = ("model", "dataset", "setting", "method", "decoder", "selection", "metric")
# By dataset and setting in the DCO and DeCoRe papers, the name of the equivalent built-in dataset
_DATASET_NAMES = {("nq_swap", "open_book"): "nq_swap_4shot", ("nq_open", "open_book"): "nq_open_oracle"}


@dataclass(frozen=True)
class PublishedValue:
    value: float
    caveat: str = ""  # why the value may not be comparable


def _get_lookup_key(row: dict[str, str]) -> tuple[str, ...]:
    """Return the _KEY_COLUMNS of a row of published.csv, with the paper's names converted to cale-bench's."""
    names = dict(row)
    if row["setting"] in ("", "open_book", "closed_book", "mc"):
        names["setting"] = "total"
    if row["method"] == "ircan":  # it has no layer, and its search is always supervised
        names["selection"] = ""
    if row["decoder"] == "dola":
        names["decoder"] = "dola_low"
    if row["paper"] != "cale":
        names["dataset"] = _DATASET_NAMES.get((row["dataset"], row["setting"]), row["dataset"])
        # DCO and DeCoRe report a substring match as EM, and truncate outputs differently before matching.
        if row["metric"] == "em":
            is_truncated_at_newline = row["method"] == "dco" or row["dataset"] == "musique"
            names["metric"] = "subspan_em" if is_truncated_at_newline else "subspan_em_punct"
    return tuple(names[column] for column in _KEY_COLUMNS)


def _has_secondary_source(row: dict[str, str]) -> bool:
    return row["source"].startswith("secondary")


def _format_caveat(row: dict[str, str]) -> str:
    caveats = []
    if row["method"] == "iti":
        caveats.append("another checkpoint")
    if _has_secondary_source(row):
        caveats.append("second-hand")
    if row["decoder"] == "dola":
        caveats.append("DoLa's range not stated")
    return ", ".join(caveats)


@cache
def _load_published_values() -> dict[tuple[str, ...], PublishedValue]:
    """A value from a secondary source never replaces an earlier value with the same key."""
    values: dict[tuple[str, ...], PublishedValue] = {}
    with Path(__file__).with_name("published.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            key = _get_lookup_key(row)
            if key not in values or not _has_secondary_source(row):
                values[key] = PublishedValue(float(row["value"]), _format_caveat(row))
    return values


def get_published_value(
    model: str, dataset: str, setting: str, method: str, decoder: str, selection: str, metric: str
) -> PublishedValue | None:
    """Return None if no value is published. `setting` is a subset name, or one of MuSiQue's four settings."""
    return _load_published_values().get((model, dataset, setting, method, decoder, selection, metric))


def get_published_layer(model: str, dataset: str, layer_selection: str) -> int | None:
    """Return the layer in Table 4 of the CaLE paper, or None if it has no such entry."""
    published = get_published_value(
        model,
        dataset,
        setting="total",
        method="cale",
        decoder="greedy",
        selection=PUBLISHED_SELECTION_NAMES[layer_selection],
        metric="layer",
    )
    return int(published.value) if published else None
