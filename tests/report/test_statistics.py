"""Intervals and p-values match hand-computed values, SciPy, and their nominal rates in simulations."""

import tracemalloc
from itertools import product

import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtr, ndtri

from cale_bench.report.statistics import (
    BOOTSTRAP_RESAMPLE_COUNT,
    SIGN_FLIP_RESAMPLE_COUNT,
    ClusterBootstrap,
    apply_holm_correction,
)

SIMULATION_COUNT = 1000  # a coverage near 95% then has a standard error of 0.7 points


def create_independent_bootstrap(row_count):
    return create_clustered_bootstrap(range(row_count))


def create_clustered_bootstrap(cluster_indices):
    return ClusterBootstrap(list(map(str, cluster_indices)))


class ScoreSimulator:
    """Samples scores with a known mean, on clusters of unequal size whose rows are correlated."""

    def __init__(self, cluster_count, is_binary):
        self.generator = np.random.default_rng(0)
        self.cluster_count = cluster_count
        self.is_binary = is_binary
        cluster_sizes = self.generator.geometric(0.25, cluster_count)
        self.cluster_indices = np.repeat(np.arange(cluster_count), cluster_sizes)

    def sample_score_pair(self, first_mean, second_mean):
        """Return the scores of two runs, whose row difficulties are correlated."""
        shared_difficulty = self._sample_difficulty()
        return [
            self._compute_scores(0.8 * shared_difficulty + 0.6 * self._sample_difficulty(), mean)
            for mean in (first_mean, second_mean)
        ]

    def _sample_difficulty(self):
        cluster_difficulty = self.generator.normal(size=self.cluster_count)[self.cluster_indices]
        return 0.8 * cluster_difficulty + 0.6 * self.generator.normal(size=len(self.cluster_indices))

    def _compute_scores(self, difficulty, mean):
        if self.is_binary:
            return (difficulty < ndtri(mean)).astype(float)
        return ndtr(2**0.5 * ndtri(mean) - difficulty)


def measure_coverage(bootstrap, pairs, true_mean, true_difference):
    """Return the fractions of intervals that contain `true_mean` and `true_difference`."""
    bootstrap.precompute_errors(
        column for scores, baseline in pairs for column in (scores, scores - baseline)
    )

    def compute_coverage(estimates, true_value):
        return np.mean([estimate.low <= 100 * true_value <= estimate.high for estimate in estimates])

    return (
        compute_coverage([bootstrap.estimate_mean(scores) for scores, _ in pairs], true_mean),
        compute_coverage([bootstrap.estimate_difference(*pair) for pair in pairs], true_difference),
    )


def test_wilson_interval_and_mcnemar_p_value_match_known_values():
    scores = np.array([1.0] * 8 + [0] * 2)
    baseline = np.array([0.0] * 6 + [1, 1, 1, 0])
    mean = create_independent_bootstrap(10).estimate_mean(scores)
    difference = create_independent_bootstrap(10).estimate_difference(scores, baseline)
    assert (mean.value, mean.low, mean.high) == pytest.approx((80, 49.02, 94.33), abs=0.01)
    assert (difference.value, difference.p) == pytest.approx((50, 2 * (1 + 7) / 2**7))  # 6 fixed, 1 broken


def test_differences_are_paired():
    baseline = np.random.default_rng(0).random(200) * 0.9
    difference = create_independent_bootstrap(200).estimate_difference(baseline + 0.02, baseline)
    margin = 1.972 * 100 * (np.ptp(baseline) + 0.02) / 200  # Student's t, times the score range on one row
    assert (difference.low, difference.high) == pytest.approx((2 - margin, 2 + margin), abs=1e-3)
    zero_difference = create_independent_bootstrap(200).estimate_difference(baseline, baseline)
    assert zero_difference.p == 1
    assert zero_difference.low < 0 < zero_difference.high


@pytest.mark.parametrize("repeated_row_count", [0, 1])
def test_four_improved_rows_are_not_significant(repeated_row_count):
    bootstrap = create_clustered_bootstrap(np.minimum(np.arange(200), 199 - repeated_row_count))
    difference = bootstrap.estimate_difference((np.arange(200) < 4).astype(float), np.zeros(200))
    assert difference.p == pytest.approx(2 / 2**4, abs=0.015)
    assert difference.low < 0


def test_repeated_rows_do_not_narrow_the_interval():
    scores = np.random.default_rng(0).random(100)
    original = create_independent_bootstrap(100).estimate_mean(scores)
    repeated = create_clustered_bootstrap(np.tile(np.arange(100), 5)).estimate_mean(np.tile(scores, 5))
    assert (repeated.low, repeated.high) == pytest.approx((original.low, original.high), abs=1e-3)
    assert original.high - original.low == pytest.approx(2 * 1.96 * 100 * scores.std() / 10, rel=0.1)


def test_interval_scales_with_the_score_range():
    scores, baseline = np.random.default_rng(0).random((2, 20))
    original = create_independent_bootstrap(20).estimate_difference(scores, baseline)
    scaled = create_independent_bootstrap(20).estimate_difference(0.1 * scores, 0.1 * baseline)
    assert (scaled.low, scaled.high) == pytest.approx((original.low / 10, original.high / 10), abs=1e-4)


def test_integer_weights_are_equivalent_to_repeated_rows():
    generator = np.random.default_rng(0)
    scores, baseline = generator.integers(2, size=(2, 50)).astype(float)
    counts = generator.integers(1, 4, 50)
    cluster_ids = [str(index) for index in range(50)]
    weighted = ClusterBootstrap(cluster_ids, counts.tolist())
    repeated = ClusterBootstrap(np.repeat(cluster_ids, counts).tolist())
    expected_mean = repeated.estimate_mean(scores.repeat(counts))
    assert vars(weighted.estimate_mean(scores)) == pytest.approx(vars(expected_mean), abs=1e-3)
    difference = weighted.estimate_difference(scores, baseline)
    expected = repeated.estimate_difference(scores.repeat(counts), baseline.repeat(counts))
    assert (difference.value, difference.p) == pytest.approx((expected.value, expected.p))


def test_all_zero_scores_have_a_nonzero_interval():
    assert ClusterBootstrap(["a", "a", "b", "c"]).estimate_mean(np.zeros(4)).high > 50


def test_clustered_intervals_match_known_values():
    """Three clusters of two rows have the means 1, 1/2 and 0, so the standard error is 0.5 / sqrt(3)."""
    bootstrap = create_clustered_bootstrap([0, 0, 1, 1, 2, 2])
    scores = np.array([1.0, 1, 1, 0, 0, 0])
    t_quantile = 4.3027
    mean = bootstrap.estimate_mean(scores)
    z_squared_per_row = t_quantile**2 / 3
    margin = 50 * (z_squared_per_row / (1 + z_squared_per_row)) ** 0.5  # Wilson's interval at a mean of 0.5
    assert (mean.value, mean.low, mean.high) == pytest.approx((50, 50 - margin, 50 + margin), abs=0.2)
    # With a tenth of those scores, the pseudo-cluster changes by the mean nonzero total: 0.15 over 6 rows.
    difference = bootstrap.estimate_difference(scores / 10, np.zeros(6))
    margin = t_quantile * (5**2 / 3 + 2.5**2) ** 0.5
    assert (difference.low, difference.high) == pytest.approx((5 - margin, 5 + margin), abs=0.3)
    assert difference.p == pytest.approx(2 / 4, abs=0.03)


def test_scores_outside_the_unit_interval_use_students_t():
    scores = np.random.default_rng(0).normal(size=12)
    mean = create_independent_bootstrap(12).estimate_mean(scores)
    expected = stats.ttest_1samp(100 * scores, 0).confidence_interval()
    assert (mean.low, mean.high) == pytest.approx(tuple(expected), rel=0.05)


def test_unscaled_mean_is_not_treated_as_a_proportion():
    values = np.array([0.0, 0.1, 0.0, 0.9, 0.0, 0.2])
    mean, low, high = ClusterBootstrap(list("abcdef")).estimate_unscaled_mean(values)
    assert mean == pytest.approx(0.2)
    assert (low, high) == pytest.approx(stats.t.interval(0.95, 5, 0.2, stats.sem(values)), abs=0.02)
    assert ClusterBootstrap(["a", "a"]).estimate_unscaled_mean(np.array([1.0, 4.0])) == (2.5, None, None)


def test_single_cluster_has_no_interval():
    bootstrap = create_clustered_bootstrap([0, 0])
    scores = np.array([1.0, 0])
    for estimate in bootstrap.estimate_mean(scores), bootstrap.estimate_difference(scores, np.zeros(2)):
        assert vars(estimate) == {"value": 50, "low": None, "high": None, "p": None}


@pytest.mark.parametrize(("fixed_count", "broken_count"), [(0, 0), (3, 3), (0, 9), (40, 22)])
def test_independent_rows_match_scipy(fixed_count, broken_count):
    scores, baseline = np.repeat([[1.0, 0, 0], [0, 1, 0]], [fixed_count, broken_count, 5], axis=1)
    bootstrap = create_independent_bootstrap(len(scores))
    mean = bootstrap.estimate_mean(scores)
    expected = stats.binomtest(fixed_count, len(scores)).proportion_ci(method="wilson")
    assert (mean.low, mean.high) == pytest.approx((100 * expected.low, 100 * expected.high))
    expected_p_value = stats.binomtest(fixed_count, fixed_count + broken_count).pvalue if broken_count else 1
    assert bootstrap.estimate_difference(scores, baseline).p == pytest.approx(expected_p_value)


@pytest.mark.parametrize("is_binary", [True, False])
def test_intervals_match_scipy_bootstrap_on_many_clusters(is_binary):
    simulator = ScoreSimulator(400, is_binary)
    scores, baseline = simulator.sample_score_pair(0.7, 0.6)
    bootstrap = create_clustered_bootstrap(simulator.cluster_indices)
    for estimate, values in [
        (bootstrap.estimate_mean(scores), scores),
        (bootstrap.estimate_difference(scores, baseline), scores - baseline),
    ]:
        expected = stats.bootstrap(
            (np.bincount(simulator.cluster_indices, values), np.bincount(simulator.cluster_indices)),
            lambda totals, sizes, axis: 100 * totals.sum(axis) / sizes.sum(axis),
            paired=True,
            random_state=0,
        ).confidence_interval
        tolerance = 0.03 * (expected.high - expected.low)
        assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=tolerance)


@pytest.mark.parametrize("is_binary", [True, False])
def test_p_value_matches_scipy_exact_permutation_test(is_binary):
    simulator = ScoreSimulator(13, is_binary)
    bootstrap = create_clustered_bootstrap(simulator.cluster_indices)
    for _ in range(3):
        scores, baseline = simulator.sample_score_pair(0.6, 0.5)
        cluster_totals = np.bincount(simulator.cluster_indices, scores - baseline)
        expected = stats.permutation_test((cluster_totals,), np.sum, permutation_type="samples").pvalue
        assert bootstrap.estimate_difference(scores, baseline).p == pytest.approx(expected, abs=0.025)


@pytest.mark.slow
@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize(("cluster_count", "mean"), [(20, 0.5), (50, 0.8), (200, 0.9)])
def test_coverage_is_95_percent_only_with_clustering(cluster_count, mean, is_binary):
    simulator = ScoreSimulator(cluster_count, is_binary)
    pairs = [simulator.sample_score_pair(mean, mean - 0.1) for _ in range(SIMULATION_COUNT)]
    clustered = create_clustered_bootstrap(simulator.cluster_indices)
    independent = create_independent_bootstrap(len(simulator.cluster_indices))
    assert measure_coverage(clustered, pairs, mean, 0.1) == pytest.approx((0.95, 0.95), abs=0.025)
    assert max(measure_coverage(independent, pairs[:400], mean, 0.1)) < 0.88


@pytest.mark.slow
@pytest.mark.parametrize("is_binary", [True, False])
def test_p_value_is_uniform_or_conservative_under_the_null_hypothesis(is_binary):
    simulator = ScoreSimulator(50, is_binary)
    bootstrap = create_clustered_bootstrap(simulator.cluster_indices)
    pairs = [simulator.sample_score_pair(0.6, 0.6) for _ in range(SIMULATION_COUNT)]
    bootstrap.precompute_errors(scores - baseline for scores, baseline in pairs)
    p_values = np.array([bootstrap.estimate_difference(*pair).p for pair in pairs])
    for level in 0.01, 0.05, 0.2, 0.5:
        tolerance = 3 * (level * (1 - level) / SIMULATION_COUNT) ** 0.5
        min_rate = 0.7 * level if is_binary else level
        assert min_rate - tolerance < np.mean(p_values <= level) < level + tolerance


def test_four_improved_clusters_are_not_significant():
    cluster_indices = np.arange(1000) // 5
    scores = (cluster_indices < 4).astype(float)
    assert create_clustered_bootstrap(cluster_indices).estimate_difference(scores, np.zeros(1000)).low < 0


def test_holm_correction_matches_known_values():
    # The sorted values are multiplied by 6, 5, 4, 3, 2 and 1, made non-decreasing, and capped at 1.
    p_values = [0.04, 0.01, 0.6, 0.011, 0.7, 0.03]
    assert apply_holm_correction(p_values) == pytest.approx([0.12, 0.06, 1, 0.06, 1, 0.12])
    assert apply_holm_correction([0.02, 0.02]) == pytest.approx([0.04, 0.04])
    assert apply_holm_correction([]) == []


def test_large_gain_is_significant_after_holm_correction_of_1000_tests():
    simulator = ScoreSimulator(200, is_binary=True)
    bootstrap = create_clustered_bootstrap(simulator.cluster_indices)
    p_value = bootstrap.estimate_difference(*simulator.sample_score_pair(0.7, 0.5)).p
    assert apply_holm_correction([p_value] + [0.5] * 999)[0] < 0.001


def test_p_value_below_the_resampling_resolution_bounds_the_exact_value():
    below_resolution_count = 0
    cases = product([(16, 0), (30, 2), (100, 25), (400, 150)], [0.5, 0.01])
    for (row_count, broken_count), magnitude in cases:
        differences = np.where(np.arange(row_count) < broken_count, -magnitude, magnitude)
        bootstrap = create_independent_bootstrap(row_count)
        p_value = bootstrap.estimate_difference(0.5 + differences / 2, 0.5 - differences / 2).p
        assert p_value >= stats.binomtest(broken_count, row_count).pvalue
        if p_value < 1 / (1 + SIGN_FLIP_RESAMPLE_COUNT):
            below_resolution_count += 1
    assert below_resolution_count >= 6


@pytest.mark.slow
def test_resample_matrix_is_not_materialized():
    scores, baseline = np.random.default_rng(0).random((2, 20_000))
    bootstrap = create_clustered_bootstrap(np.arange(20_000) % 19_000)
    tracemalloc.start()
    bootstrap.estimate_mean(scores)
    bootstrap.estimate_difference(scores, baseline)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    float32_matrix_bytes = 4 * BOOTSTRAP_RESAMPLE_COUNT * 19_000
    assert peak_bytes < 0.15 * float32_matrix_bytes


def test_precomputed_errors_match_reference_bootstrap_in_one_pass(record_calls):
    cluster_indices = np.arange(101) % 37
    cluster_sizes = np.bincount(cluster_indices)
    columns = 5 * np.random.default_rng(1).random((3, 101))
    generator = np.random.default_rng(0)
    resamples = [generator.integers(37, size=37) for _ in range(BOOTSTRAP_RESAMPLE_COUNT)]
    bootstrap = ClusterBootstrap([f"{index:02}" for index in cluster_indices])
    resampling_calls = record_calls(ClusterBootstrap, "_generate_resample_weights")
    bootstrap.precompute_errors(columns)
    for column in columns:
        cluster_totals = np.bincount(cluster_indices, column)
        means = [cluster_totals[indices].sum() / cluster_sizes[indices].sum() for indices in resamples]
        expected = np.std(means) * (37 / 36) ** 0.5
        assert bootstrap._compute_standard_error(cluster_totals) == pytest.approx(expected, rel=1e-5)
    assert len(resampling_calls) == 1
