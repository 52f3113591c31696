"""The distribution functions equal SciPy's."""

import pytest
from scipy.special import bdtr, stdtrit

from cale_bench.report.distributions import compute_binomial_tail, compute_t_quantile


@pytest.mark.parametrize("degrees_of_freedom", [1, 1.01, 1.5, 2, 3.7, 9, 30.25, 499, 20_000, 1_000_000])
def test_t_quantile(degrees_of_freedom):
    expected = stdtrit(degrees_of_freedom, 0.975)
    assert compute_t_quantile(0.975, degrees_of_freedom) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("counts", [(0, 1), (0, 7), (3, 10), (5, 10), (40, 900), (9_800, 20_000), (0, 5_000)])
def test_binomial_tail(counts):
    assert compute_binomial_tail(*counts) == pytest.approx(bdtr(*counts, 0.5), rel=1e-9, abs=0)
