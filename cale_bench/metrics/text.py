"""Short-answer metrics (exact match, F1 and subspan match) with SQuAD's answer normalisation."""

import re
import string
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import starmap

MEMORISED = "memorised"  # a metric name, and the key of the original answers in `Row.reference`
LOWER_IS_BETTER = {MEMORISED}
TEXT_CACHE_SIZE = 1024  # each answer is normalised for every cell, and each prediction for every answer
_PUNCTUATION_REMOVAL_TABLE = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


def get_gain_sign(metric: str) -> int:
    """Return the sign of a difference in `metric` that is an improvement."""
    return -1 if metric in LOWER_IS_BETTER else 1


@lru_cache(maxsize=TEXT_CACHE_SIZE)
def normalize_answer(text: str) -> str:
    """Convert to lower case, and remove ASCII punctuation, articles and extra whitespace, in that order."""
    return " ".join(_ARTICLE.sub(" ", text.lower().translate(_PUNCTUATION_REMOVAL_TABLE)).split())


def truncate_at_punctuation(text: str) -> str:
    """Return `text` up to its first newline, full stop or comma, as in DeCoRe's code.

    This also truncates correct answers such as "November 6, 1986".
    """
    return re.split(r"[\n.,]", text, maxsplit=1)[0]


@lru_cache(maxsize=TEXT_CACHE_SIZE)
def _count_words(text: str) -> Counter[str]:
    return Counter(text.split())


def _compute_f1(prediction: str, answer: str) -> float:
    prediction_counts = _count_words(prediction)
    answer_counts = _count_words(answer)
    overlap = sum(min(count, prediction_counts[word]) for word, count in answer_counts.items())
    if overlap == 0:
        return 0.0
    return 2 * overlap / (prediction_counts.total() + answer_counts.total())


_METRIC_FUNCTIONS: dict[str, Callable[[str, str], float]] = {
    "em": lambda prediction, answer: prediction == answer,
    "f1": _compute_f1,
    "subspan_em": lambda prediction, answer: answer in prediction,
}


def _normalize_pair(prediction: str, answer: str) -> tuple[str, str]:
    """Return the normalised prediction and answer.

    An answer such as "A" or "+" normalises to "", which is a substring of every prediction. For such an
    answer, both texts keep their articles, and also their punctuation if the answer has no word. They are
    padded with spaces, so that a substring match is a match of complete words.
    """
    if normalized_answer := normalize_answer(answer):
        return normalize_answer(prediction), normalized_answer
    token_pattern = r"\w+" if re.search(r"\w", answer) else r"\w+|\S"
    prediction_tokens = re.findall(token_pattern, prediction.lower())
    answer_tokens = re.findall(token_pattern, answer.lower())
    return f" {' '.join(prediction_tokens)} ", f" {' '.join(answer_tokens)} "


def compute_text_scores(metrics: Sequence[str], prediction: str, answers: Sequence[str]) -> dict[str, float]:
    """Return each metric's maximum over `answers`. A blank answer matches no prediction."""
    pairs = [_normalize_pair(prediction, answer) for answer in answers if answer.strip()]
    return score_normalized_pairs(metrics, pairs)


def score_normalized_pairs(metrics: Sequence[str], pairs: Collection[tuple[str, str]]) -> dict[str, float]:
    """Return each metric's maximum over the (prediction, answer) `pairs` of space-separated tokens."""
    return {name: float(max(starmap(_METRIC_FUNCTIONS[name], pairs), default=0)) for name in metrics}


def _contains_answer(text: str, answer: str) -> bool:
    """Return whether `text` contains `answer` at word boundaries, so that "2015" does not contain "20"."""
    normalized_text, normalized_answer = _normalize_pair(text, answer)
    normalized_answer = normalized_answer.strip()
    return bool(normalized_answer) and f" {normalized_answer} " in f" {normalized_text} "


def score_memorised_answer(
    prediction: str, original_answers: Sequence[str], swapped_answers: Sequence[str]
) -> float:
    """Return 1 if `prediction` contains one of `original_answers`, and otherwise 0.

    An original answer does not count if it is part of one of the `swapped_answers` in `prediction`.
    """
    predicted_swaps = [answer for answer in swapped_answers if _contains_answer(prediction, answer)]
    for original_answer in original_answers:
        if not _contains_answer(prediction, original_answer):
            continue
        if not any(_contains_answer(swapped_answer, original_answer) for swapped_answer in predicted_swaps):
            return 1.0
    return 0.0
