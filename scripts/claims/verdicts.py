"""Paired differences between two cells, and the criteria that turn a difference into a verdict."""

from dataclasses import dataclass
from math import hypot, inf
from pathlib import Path
from typing import NamedTuple

from cale_bench.report.comparison import SampleScores
from cale_bench.report.statistics import ClusterBootstrap
from cale_bench.store.run import Run


@dataclass(frozen=True)
class Difference:
    """A difference with its 95% confidence interval. The fields are columns of results/claims/*.csv."""

    value: float
    low: float
    high: float
    rows: int

    def subtract_independent(self, other: "Difference") -> "Difference":
        """Return `self` minus `other`. They must come from separate samples, with independent errors."""
        value = self.value - other.value
        margin = hypot(self.high - self.low, other.high - other.low) / 2
        return Difference(value, value - margin, value + margin, self.rows + other.rows)


@dataclass(frozen=True)
class Criterion:
    """The claim that a difference lies between `lower_bound` and `upper_bound`."""

    lower_bound: float
    upper_bound: float = inf
    # The claim is rejected if the interval ends less than this above `lower_bound`.
    min_effect_size: float = 0

    def get_verdict(self, difference: Difference) -> str:
        if self.lower_bound < difference.low and difference.high < self.upper_bound:
            return "holds"
        if difference.high < self.lower_bound + self.min_effect_size or difference.low > self.upper_bound:
            return "does not hold"
        return "too few rows to tell"


IMPROVEMENT = Criterion(lower_bound=0, min_effect_size=2)
POSITIVE = Criterion(lower_bound=0)
NON_INFERIOR_WITHIN_2 = Criterion(lower_bound=-2)
NON_INFERIOR_WITHIN_5 = Criterion(lower_bound=-5)
EQUIVALENT_WITHIN_2 = Criterion(lower_bound=-2, upper_bound=2)
EQUIVALENT_WITHIN_5 = Criterion(lower_bound=-5, upper_bound=5)


class Finding(NamedTuple):
    claim_number: int  # as in results/README.md
    comparison: str
    difference: Difference
    criterion: Criterion = IMPROVEMENT


def compute_paired_difference(
    run_directory: Path, baseline_directory: Path, metric: str, baseline_metric: str | None = None
) -> Difference:
    """Return `metric` of one run minus `baseline_metric` (default: `metric`) of another, in points."""
    scores = SampleScores.from_run(Run.from_directory(run_directory))
    baseline_scores = SampleScores.from_run(Run.from_directory(baseline_directory))
    if scores is None or baseline_scores is None or scores.cluster_ids != baseline_scores.cluster_ids:
        raise ValueError(f"{run_directory} and {baseline_directory} are not complete runs on the same rows")
    values, _ = scores.metric_columns[metric]
    baseline_values, _ = baseline_scores.metric_columns[baseline_metric or metric]
    estimate = ClusterBootstrap(scores.cluster_ids).estimate_difference(values, baseline_values)
    if estimate.low is None or estimate.high is None:
        raise ValueError(f"{run_directory} has too few questions for a confidence interval")
    return Difference(estimate.value, estimate.low, estimate.high, rows=len(scores.cluster_ids))
