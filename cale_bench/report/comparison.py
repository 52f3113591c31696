"""Groups comparable runs, and computes their scores and their paired differences from a baseline run."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np

from cale_bench.metrics.text import MEMORISED, get_gain_sign
from cale_bench.report.published import PUBLISHED_SELECTION_NAMES, PublishedValue, get_published_value
from cale_bench.report.statistics import ClusterBootstrap, Estimate, FloatArray
from cale_bench.store.run import MetricColumns, Run

MEMORIZED_METRIC_NOTE = f"{MEMORISED} is how often the answer from before the swap is given. Lower is better."
MEMORIZED_LOWER_BOUND_NOTE = (
    f"At gold length {MEMORISED} is a lower bound, since a longer original answer is cut."
)
# Overriding these settings keeps a run comparable with the published values.
# The scorer settings qualify because a different scorer model changes the metric's name.
PROTOCOL_PRESERVING_KEYS = {
    "model.dtype",
    "model.path",
    "method.layer",
    "method.search",
    "dataset.subset",
    "dataset.setting",
    "dataset.bertscore_model",
    "dataset.bertscore_layer",
    "dataset.factkb_model",
}
# By flag name: the sample key that the flag depends on, and a predicate on that key's value.
SAMPLE_FLAGS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "empty": ("prediction", lambda prediction: not prediction.strip()),
    "length_limited": ("stop", lambda stop_reason: stop_reason == "length"),
    "truncated": ("truncated", bool),
}


@dataclass(frozen=True)
class MetricResult:
    """The result of one run on one metric. If `score` is None, `missing_reason` gives the cause."""

    run: Run
    metric: str
    score: Estimate | None = None
    difference: Estimate | None = None
    published: PublishedValue | None = None
    flag_percentages: dict[str, float] = field(default_factory=dict)  # by applicable name in SAMPLE_FLAGS
    passes_per_token: float | None = None
    missing_reason: str = ""
    baseline: Run | None = None  # the run that `difference` is relative to

    @property
    def gain_sign(self) -> int:
        """1 if a higher score is better, and -1 if a lower score is better."""
        return get_gain_sign(self.metric)

    @property
    def seconds_per_row(self) -> float | None:
        return self.run.record.timings.seconds_per_row if self.score else None


@dataclass(frozen=True)
class Comparison:
    """Runs with the same weights, dtype, protocol and rows, and their results on each metric."""

    runs: list[Run]
    against: str
    results: list[MetricResult]
    notes: list[str]


@dataclass(frozen=True)
class SampleScores:
    """The per-row values of a run that a report needs, sorted by row id so that runs can be paired."""

    cluster_ids: list[str]
    # Scores and weights, each [rows], of the metrics that every row has
    metric_columns: dict[str, tuple[FloatArray, FloatArray]]
    scorer_versions: dict[str, str]  # by name, for the metrics that have a scorer
    flag_percentages: dict[str, float]
    passes_per_token: float | None

    @classmethod
    def from_run(cls, run: Run) -> SampleScores | None:
        """Return None if `run` is incomplete or has no rows.

        The samples are streamed, because their prompts would dominate the memory use.
        """
        if not run.record.complete:
            return None
        row_ids = []
        cluster_ids = []
        passes_per_token = []
        scorer_versions: dict[str, str] = {}
        columns = MetricColumns(run.record.metric_names)
        flag_values = defaultdict(list)
        for sample in run.read_samples():
            row_ids.append(sample["id"])
            cluster_ids.append(sys.intern(sample["group"]))  # all runs of a comparison share these strings
            columns.add_sample(sample)
            scorer_versions = scorer_versions or sample.get("scored_by", {})
            if "cost" in sample:
                passes_per_token.append(sample["cost"]["passes_per_token"])
            for flag_name, (key, is_flagged) in SAMPLE_FLAGS.items():
                if key in sample:
                    flag_values[flag_name].append(is_flagged(sample.get(key)))
        if not row_ids or len(row_ids) != run.record.n:
            return None
        sorted_indices = sorted(range(len(row_ids)), key=row_ids.__getitem__)
        return cls(
            cluster_ids=[cluster_ids[index] for index in sorted_indices],
            metric_columns={
                metric: (np.take(scores, sorted_indices), np.take(weights, sorted_indices))
                for metric, (scores, weights) in columns.get_complete_columns().items()
            },
            scorer_versions=scorer_versions,
            flag_percentages={name: 100 * fmean(values) for name, values in flag_values.items()},
            passes_per_token=fmean(passes_per_token) if passes_per_token else None,
        )


ScoredRun = tuple[Run, SampleScores]


def get_cell_name(run: Run) -> str:
    return f"{run.record.method}+{run.record.decoder}"


def get_prompt_name(run: Run) -> str:
    return run.record.config.dataset.prompt


def compare_runs(runs: Sequence[Run], against: str, *, use_single_baseline: bool = False) -> list[Comparison]:
    """Group `runs` into comparisons, whose baseline is the cell named `against`.

    A run with a non-default prompt is compared with the baseline that has the same prompt, and that
    baseline with the one that has the default prompt. With `use_single_baseline`, every run of a
    comparison has the same baseline.
    """
    runs_by_comparison: dict[str, dict[str, Run]] = defaultdict(dict)
    for run in runs:
        runs_by_id = runs_by_comparison[run.record.comparison]
        if run.record.complete or run.record.id not in runs_by_id:  # of several copies, keep a complete one
            runs_by_id[run.record.id] = run
    return [
        _ComparisonBuilder(list(runs_by_id.values()), against, use_single_baseline).build_comparison()
        for runs_by_id in runs_by_comparison.values()
    ]


class _ComparisonBuilder:
    """Computes the results and notes of one group of comparable runs."""

    def __init__(self, runs: list[Run], against: str, use_single_baseline: bool) -> None:
        self._against = against
        self._use_single_baseline = use_single_baseline
        self._runs = sorted(runs, key=self._get_sort_key)
        self._runs_with_scores = [(run, SampleScores.from_run(run)) for run in self._runs]
        self._scored_runs = [(run, scores) for run, scores in self._runs_with_scores if scores]
        self._baselines_by_prompt: dict[str, list[ScoredRun]] = {}
        for run, sample_scores in self._scored_runs:
            if get_cell_name(run) == against:
                self._baselines_by_prompt.setdefault(get_prompt_name(run), []).append((run, sample_scores))
        self._bootstraps_by_weights: dict[bytes, ClusterBootstrap] = {}
        self._notes = self._build_notes()

    def build_comparison(self) -> Comparison:
        self._precompute_errors()
        metrics = dict.fromkeys(metric for run in self._runs for metric in run.record.metric_names)
        results = [
            self._compute_result(run, sample_scores, metric)
            for metric in metrics
            for run, sample_scores in self._runs_with_scores
        ]
        return Comparison(self._runs, self._against, results, self._notes)

    def _get_sort_key(self, run: Run) -> tuple[bool, str, bool]:
        """Order runs by prompt, with the default prompt first, and with the baseline first in each."""
        prompt_name = get_prompt_name(run)
        return prompt_name != "default", prompt_name, get_cell_name(run) != self._against

    def _find_baselines(self, run: Run) -> list[ScoredRun]:
        """Return the candidate baselines of `run`. It has a difference only if there is exactly one."""
        default_baselines = self._baselines_by_prompt.get("default")
        if self._use_single_baseline:
            return default_baselines or [
                baseline for baselines in self._baselines_by_prompt.values() for baseline in baselines
            ]
        if default_baselines and get_cell_name(run) == self._against:
            return default_baselines
        return self._baselines_by_prompt.get(get_prompt_name(run), [])

    def _build_notes(self) -> list[str]:
        notes = []
        for run, _ in self._scored_runs:
            baseline_count = len(self._find_baselines(run))
            if baseline_count != 1:
                notes.append(
                    f"No differences: {baseline_count} finished cells on these rows are {self._against}, "
                    "not one. Name another with against=METHOD+DECODER."
                )
        if len(set(map(get_prompt_name, self._runs))) > 1 and not self._use_single_baseline:
            notes.append(
                f"Under another prompt, {self._against} is compared with the default prompt, "
                "and other cells with it."
            )
        if any(MEMORISED in run.record.metric_names for run in self._runs):
            notes.append(MEMORIZED_METRIC_NOTE)
            if self._runs[0].record.config.dataset.settings.get("length") == "gold":
                notes.append(MEMORIZED_LOWER_BOUND_NOTE)
        return notes

    def _get_bootstrap(self, weights: FloatArray) -> ClusterBootstrap:
        """Return the bootstrap that all runs and metrics with these row `weights` share."""
        key = weights.tobytes()
        if key not in self._bootstraps_by_weights:
            _, sample_scores = self._scored_runs[0]
            self._bootstraps_by_weights[key] = ClusterBootstrap(sample_scores.cluster_ids, weights.tolist())
        return self._bootstraps_by_weights[key]

    def _precompute_errors(self) -> None:
        """Register every score and difference, so that each bootstrap generates its resamples only once."""
        for run, sample_scores in self._scored_runs:
            baselines = self._find_baselines(run)
            baseline_columns = baselines[0][1].metric_columns if baselines else {}
            for metric, (scores, weights) in sample_scores.metric_columns.items():
                columns = [scores]
                if metric in baseline_columns:
                    baseline_scores, _ = baseline_columns[metric]
                    columns.append(scores - baseline_scores)
                self._get_bootstrap(weights).precompute_errors(columns)

    def _compute_result(self, run: Run, sample_scores: SampleScores | None, metric: str) -> MetricResult:
        """If the run and its baseline have different scorer versions, add a note instead of a difference."""
        if sample_scores is None or metric not in sample_scores.metric_columns:
            reason = _get_missing_reason(run, metric, is_complete=sample_scores is not None)
            return MetricResult(run, metric, missing_reason=reason)
        scores, weights = sample_scores.metric_columns[metric]
        bootstrap = self._get_bootstrap(weights)
        result = MetricResult(
            run,
            metric,
            score=bootstrap.estimate_mean(scores),
            published=find_published_score(run, metric),
            flag_percentages=sample_scores.flag_percentages,
            passes_per_token=sample_scores.passes_per_token,
        )
        baselines = self._find_baselines(run)
        if len(baselines) != 1:
            return result
        baseline_run, baseline_sample_scores = baselines[0]
        if baseline_run is run or metric not in baseline_sample_scores.metric_columns:
            return result
        if sample_scores.scorer_versions.get(metric) != baseline_sample_scores.scorer_versions.get(metric):
            self._notes.append(f"No difference in {metric} where its scorer changed. Run `cale-bench score`.")
            return result
        baseline_scores, _ = baseline_sample_scores.metric_columns[metric]
        difference = bootstrap.estimate_difference(scores, baseline_scores)
        return replace(result, difference=difference, baseline=baseline_run)


def _get_missing_reason(run: Run, metric: str, is_complete: bool) -> str:
    if run.record.undefined:
        return f"undefined: {run.record.undefined}"
    if not is_complete:
        return "unfinished: run its command again" if run.record.n else "no rows in this subset"
    if metric == MEMORISED:  # `cale-bench score` loads no dataset, so it lacks the original answers
        return "not scored: run its command again"
    return (run.record.unscored or {}).get(metric, "not scored: run `cale-bench score`")


def matches_published_protocol(run: Run) -> bool:
    """Return whether the rows and settings of `run` are comparable with those of the paper."""
    changed_keys = {
        key for key, value in run.record.changed.items() if (key, value) != ("dataset.length", "gold")
    }
    return run.record.as_published and changed_keys <= PROTOCOL_PRESERVING_KEYS


def find_published_score(run: Run, metric: str) -> PublishedValue | None:
    if not matches_published_protocol(run):
        return None
    record = run.record
    dataset = record.config.dataset
    return get_published_value(
        model=record.model,
        dataset=record.dataset,
        setting=dataset.subset if dataset.subset != "total" else dataset.settings.get("setting", "total"),
        method=record.method,
        decoder=record.decoder,
        selection=PUBLISHED_SELECTION_NAMES.get(record.selection or "", ""),
        metric=metric,
    )
