"""The quantile of Student's t and the tail of the binomial distribution.

Importing SciPy for them would take a fifth of the time of a command whose results are all cached.
"""

import math
from functools import cache
from statistics import NormalDist

import numpy as np

QUADRATURE_POINTS = 64
NEWTON_STEPS = 20  # the worst case is one degree of freedom, which needs about 8


@cache
def compute_t_quantile(probability: float, degrees_of_freedom: float) -> float:
    """Return a quantile of Student's t, for a `probability` from 0.5 to 0.975 and `degrees_of_freedom` >= 1.

    The distribution function is concave above 0, so Newton's method converges from the normal quantile.
    """
    exponent = (degrees_of_freedom + 1) / 2
    scale = math.exp(math.lgamma(exponent) - math.lgamma(degrees_of_freedom / 2))
    scale /= math.sqrt(degrees_of_freedom * math.pi)
    nodes, weights = _get_quadrature()
    quantile = NormalDist().inv_cdf(probability)
    for _ in range(NEWTON_STEPS):
        points = quantile * np.append((nodes + 1) / 2, 1)
        densities = scale * np.exp(-exponent * np.log1p(points**2 / degrees_of_freedom))
        cumulative_probability = 0.5 + quantile / 2 * (weights @ densities[:-1])
        quantile += float((probability - cumulative_probability) / densities[-1])
    return quantile


@cache
def _get_quadrature() -> tuple[np.ndarray, np.ndarray]:
    return np.polynomial.legendre.leggauss(QUADRATURE_POINTS)


def compute_binomial_tail(success_count: int, trial_count: int) -> float:
    """Return the probability of at most `success_count` successes, each of probability 1/2."""
    outcome_count = coefficient = math.comb(trial_count, success_count)
    for count in range(success_count, 0, -1):
        coefficient = coefficient * count // (trial_count - count + 1)
        outcome_count += coefficient
        if coefficient < outcome_count >> 80:  # the remaining terms are below float precision
            break
    return outcome_count / (1 << trial_count)
