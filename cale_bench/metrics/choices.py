"""Multiple-choice metrics, computed from the log-probability of each answer choice."""

import math
from collections.abc import Sequence

from cale_bench.utils.errors import BenchError


def is_most_likely(logprob: float, other_logprobs: Sequence[float]) -> bool:
    """Return whether `logprob` is strictly greater than all of `other_logprobs`. A tie gives False."""
    _check_finite_logprobs([logprob, *other_logprobs])
    return logprob > max(other_logprobs)


def compute_normalized_probability(true_logprobs: Sequence[float], false_logprobs: Sequence[float]) -> float:
    """Return the probability mass of the true choices, divided by that of all choices."""
    _check_finite_logprobs([*true_logprobs, *false_logprobs])
    # Subtract the maximum, because exp(-2000) underflows to 0.
    max_logprob = max(*true_logprobs, *false_logprobs)
    true_mass = sum(math.exp(logprob - max_logprob) for logprob in true_logprobs)
    false_mass = sum(math.exp(logprob - max_logprob) for logprob in false_logprobs)
    return true_mass / (true_mass + false_mass)


def _check_finite_logprobs(logprobs: Sequence[float]) -> None:
    if not all(map(math.isfinite, logprobs)):
        raise BenchError("a choice's log-probability is NaN or infinite, so its row cannot be scored.")
