"""95% confidence intervals and paired significance tests. See docs/reports.md.

A cluster is a set of rows that share a question. Its rows are resampled, or sign-flipped, together.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import erfc, hypot, sqrt
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from cale_bench.report.distributions import compute_binomial_tail, compute_t_quantile

SIGN_FLIP_RESAMPLE_COUNT = 4000
BOOTSTRAP_RESAMPLE_COUNT = 2000
BOOTSTRAP_BATCH_SIZE = 16  # resamples in memory at a time; all of them would take 8 KB per cluster
UPPER_QUANTILE = 0.975
FloatArray = NDArray[np.float64]
# [256, 8]: the bits of each byte value, as -1 and 1
SIGNS_BY_BYTE = 2.0 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) - 1


@dataclass(frozen=True)
class Estimate:
    """A mean and its interval in percent, and the p-value if it is a difference.

    The interval and the p-value are None if they require resampling and there is only one cluster.
    """

    value: float
    low: float | None = None
    high: float | None = None
    p: float | None = None


class ClusterBootstrap:
    """Estimates means and differences on one set of rows.

    `cluster_ids` and `weights` have one item per row, and so does every array that the methods take.
    """

    def __init__(self, cluster_ids: Sequence[str], weights: Sequence[float] | None = None) -> None:
        self.cluster_indices = np.unique(cluster_ids, return_inverse=True)[1]
        self.is_weighted = weights is not None and min(weights) < max(weights)
        self.weights = np.array(weights, dtype=np.float64) if self.is_weighted else np.ones(len(cluster_ids))
        self.cluster_weights = np.bincount(self.cluster_indices, self.weights)
        self.cluster_count = len(self.cluster_weights)
        # Both are keyed by the result of `_encode_centered_totals`.
        self._standard_errors: dict[bytes, float] = {}
        self._pending_keys: set[bytes] = set()

    def precompute_errors(self, columns: Iterable[FloatArray]) -> None:
        """Register per-row scores or differences, so that one resampling pass computes all their errors."""
        for column in columns:
            key = self._encode_centered_totals(self._sum_by_cluster(column))
            if key not in self._standard_errors:
                self._pending_keys.add(key)

    def estimate_mean(self, scores: FloatArray) -> Estimate:
        """Return a Wilson interval if `scores` lie in [0, 1], and a Student's t interval otherwise."""
        mean = float(np.average(scores, weights=self.weights))
        is_proportion = scores.min() >= 0 and scores.max() <= 1
        # If every score is 0, or every score is 1, the bootstrap would give an interval of zero width.
        if self._is_independent_and_binary(scores) or (is_proportion and mean in (0, 1)):
            z_squared = NormalDist().inv_cdf(UPPER_QUANTILE) ** 2
            low, high = _compute_wilson_interval(mean, z_squared / self.cluster_count)
            return _create_percent_estimate(mean, low, high)
        if self.cluster_count < 2:
            return Estimate(100 * mean)
        margin = self._compute_margin(self._compute_standard_error(self._sum_by_cluster(scores)))
        if not is_proportion:
            return _create_percent_estimate(mean, mean - margin, mean + margin)
        # Use the effective sample size: the number of independent binary rows that gives the same margin.
        low, high = _compute_wilson_interval(mean, margin**2 / (mean * (1 - mean)))
        return _create_percent_estimate(mean, low, high)

    def estimate_unscaled_mean(self, values: FloatArray) -> tuple[float, float | None, float | None]:
        """Return the mean and the bounds of its Student's t interval, in the unit of `values`."""
        mean = float(np.average(values, weights=self.weights))
        if self.cluster_count < 2:
            return mean, None, None
        margin = self._compute_margin(self._compute_standard_error(self._sum_by_cluster(values)))
        return mean, mean - margin, mean + margin

    def estimate_difference(self, scores: FloatArray, baseline_scores: FloatArray) -> Estimate:
        """Return the mean of `scores - baseline_scores`, with its paired interval and p-value."""
        differences = scores - baseline_scores
        mean = float(np.average(differences, weights=self.weights))
        if self.cluster_count < 2:
            return Estimate(100 * mean)
        cluster_totals = self._sum_by_cluster(differences)
        nonzero_totals = cluster_totals[cluster_totals != 0]
        if self._is_independent_and_binary(scores, baseline_scores):
            p_value = _compute_mcnemar_p_value(nonzero_totals)
        else:
            p_value = _compute_sign_flip_p_value(nonzero_totals)
        # The bootstrap underestimates the error if few clusters differ, so add half a pseudo-cluster that
        # improves and half of one that regresses. Each changes by the mean absolute nonzero total, and by at
        # least the range of the scores on one row.
        row_effect = (float(np.ptp([scores, baseline_scores])) or 1.0) / len(differences)
        cluster_effect = (
            np.abs(nonzero_totals).sum() / max(1, len(nonzero_totals)) / self.cluster_weights.sum()
        )
        standard_error = hypot(self._compute_standard_error(cluster_totals), max(row_effect, cluster_effect))
        margin = self._compute_margin(standard_error)
        return _create_percent_estimate(mean, max(-1, mean - margin), min(1, mean + margin), p_value)

    def _is_independent_and_binary(self, *columns: FloatArray) -> bool:
        is_independent = self.cluster_count == len(self.cluster_indices) and not self.is_weighted
        return is_independent and all(((scores == 0) | (scores == 1)).all() for scores in columns)

    def _sum_by_cluster(self, values: FloatArray) -> FloatArray:
        return np.bincount(self.cluster_indices, weights=values * self.weights).astype(np.float64)

    def _encode_centered_totals(self, cluster_totals: FloatArray) -> bytes:
        """Subtract the overall mean from `cluster_totals` [clusters], and return their float32 bytes."""
        expected_totals = self.cluster_weights * cluster_totals.sum() / self.cluster_weights.sum()
        return bytes((cluster_totals - expected_totals).astype(np.float32).tobytes())

    def _generate_resample_weights(self) -> Iterator[NDArray[np.float32]]:
        """Yield batches [BOOTSTRAP_BATCH_SIZE, clusters] of each cluster's weight in a resampled mean.

        The seed is fixed, so every run is evaluated on the same resamples.
        """
        generator = np.random.default_rng(0)
        shape = BOOTSTRAP_BATCH_SIZE, self.cluster_count
        resample_offsets = self.cluster_count * np.arange(BOOTSTRAP_BATCH_SIZE)[:, None]
        for _ in range(BOOTSTRAP_RESAMPLE_COUNT // BOOTSTRAP_BATCH_SIZE):
            indices = resample_offsets + generator.integers(self.cluster_count, size=shape)
            counts = np.bincount(indices.ravel(), minlength=indices.size).reshape(shape).astype(np.float64)
            yield (counts / (counts @ self.cluster_weights)[:, None]).astype(np.float32)

    def _compute_standard_error(self, cluster_totals: FloatArray) -> float:
        """Return the bootstrap standard error of the mean.

        Intervals are built from it, because a percentile interval has only 90% coverage on few clusters.
        """
        key = self._encode_centered_totals(cluster_totals)
        if key not in self._standard_errors:
            self._pending_keys.add(key)
            self._compute_pending_errors()
        return self._standard_errors[key]

    def _compute_pending_errors(self) -> None:
        keys = list(self._pending_keys)
        columns = [np.frombuffer(key, np.float32) for key in keys]
        resampled_means = np.hstack(  # [columns, resamples]
            [[weights @ column for column in columns] for weights in self._generate_resample_weights()]
        )
        bessel_correction = sqrt(self.cluster_count / (self.cluster_count - 1))
        for key, column_means in zip(keys, resampled_means, strict=True):
            self._standard_errors[key] = float(column_means.std()) * bessel_correction
        self._pending_keys.clear()

    def _compute_margin(self, standard_error: float) -> float:
        """Return the half-width of a Student's t interval, with Kish's effective number of clusters."""
        effective_cluster_count = self.cluster_weights.sum() ** 2 / (self.cluster_weights**2).sum()
        degrees_of_freedom = max(1, float(effective_cluster_count) - 1)
        return compute_t_quantile(UPPER_QUANTILE, degrees_of_freedom) * standard_error


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return Holm's adjusted p-values in the input order. They hold under any dependence among the tests."""
    sorted_indices = np.argsort(p_values)
    multipliers = np.arange(len(p_values), 0, -1)
    adjusted_p_values = np.empty(len(p_values))
    adjusted_p_values[sorted_indices] = np.maximum.accumulate(np.sort(p_values) * multipliers)
    return [min(1.0, float(p_value)) for p_value in adjusted_p_values]


def _compute_mcnemar_p_value(differences: FloatArray) -> float:
    """Return McNemar's exact two-sided p-value for the nonzero `differences` of binary scores."""
    minority_count = int(min((differences > 0).sum(), (differences < 0).sum()))
    return min(1.0, 2 * compute_binomial_tail(minority_count, len(differences)))


def _compute_sign_flip_p_value(differences: FloatArray) -> float:
    """Estimate the probability that `differences` with random signs have at least the observed absolute sum.

    For binary scores on independent rows, this is McNemar's test.
    """
    extreme_count = int((np.abs(_sample_signed_sums(differences)) >= abs(differences.sum()) - 1e-9).sum())
    p_value = (1 + extreme_count) / (1 + SIGN_FLIP_RESAMPLE_COUNT)
    if extreme_count:
        return p_value
    # Holm's correction over a large table needs p-values below the resolution of the resamples.
    return min(p_value, _compute_sign_flip_bound(differences))


def _sample_signed_sums(differences: FloatArray) -> FloatArray:
    """Return SIGN_FLIP_RESAMPLE_COUNT sums of `differences` with random signs, from a fixed seed.

    One random byte selects the signs of eight differences, so no [resamples, clusters] matrix is built.
    """
    chunks = np.pad(differences, (0, -len(differences) % 8)).reshape(-1, 8)
    sums_by_byte = chunks @ SIGNS_BY_BYTE.T  # [chunks, 256]
    generator = np.random.PCG64(0)
    sums = np.zeros(SIGN_FLIP_RESAMPLE_COUNT)
    for chunk_sums in sums_by_byte:
        random_bytes = generator.random_raw(SIGN_FLIP_RESAMPLE_COUNT // 8).view(np.uint8)
        sums += chunk_sums.take(random_bytes)
    return sums


def _compute_sign_flip_bound(differences: FloatArray) -> float:
    """Return 3.18 times the normal p-value, which bounds the exact one (Bentkus and Dzindzalieva 2015)."""
    return 3.18 * erfc(abs(differences.sum()) / sqrt(2 * (differences**2).sum()))


def _compute_wilson_interval(mean: float, z_squared_per_row: float) -> tuple[float, float]:
    """Return the Wilson score interval of the proportion `mean`. `z_squared_per_row` is z^2 / n."""
    center = mean + z_squared_per_row / 2
    margin = sqrt(z_squared_per_row * mean * (1 - mean) + z_squared_per_row**2 / 4)
    low = max(0, (center - margin) / (1 + z_squared_per_row))
    high = min(1, (center + margin) / (1 + z_squared_per_row))
    # Rounding errors must not exclude the mean, because a plot's error bar would then be negative.
    return min(mean, low), max(mean, high)


def _create_percent_estimate(mean: float, low: float, high: float, p_value: float | None = None) -> Estimate:
    return Estimate(100 * mean, 100 * float(low), 100 * float(high), p_value)
