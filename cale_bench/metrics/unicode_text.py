"""Short-answer metrics for a user's data. Unlike SQuAD's, they keep signs, symbols and word boundaries."""

import re
from collections.abc import Sequence

from cale_bench.metrics.text import score_normalized_pairs
from cale_bench.metrics.unicode_tokens import fold_text, split_tokens

ARTICLES = frozenset({"a", "an", "the"})
WORD_OR_MARK = re.compile(r"[^\W_]+|\S")


def compute_unicode_scores(
    metrics: Sequence[str], prediction: str, answers: Sequence[str]
) -> dict[str, float]:
    """Return each metric's maximum over `answers`, and over splitting and joining compound words."""
    token_pairs = [
        _tokenize_pair(prediction, answer, join_compounds)
        for answer in answers
        for join_compounds in (False, True)
    ]
    # With a space at each end, a substring match is a match of complete tokens.
    text_pairs = {
        (f" {' '.join(prediction_tokens)} ", f" {' '.join(answer_tokens)} ")
        for prediction_tokens, answer_tokens in token_pairs
        if answer_tokens
    }
    return score_normalized_pairs(metrics, text_pairs)


def _tokenize_pair(prediction: str, answer: str, join_compounds: bool) -> tuple[list[str], list[str]]:
    """Return the tokens of `prediction` and of `answer`, without articles."""
    answer_tokens = split_tokens(answer, join_compounds)
    if not answer_tokens:  # the answer is punctuation, such as "?"
        return WORD_OR_MARK.findall(fold_text(prediction)), WORD_OR_MARK.findall(fold_text(answer))
    articles = ARTICLES - {answer_tokens[-1]}  # "Vitamin A" ends in a letter, and not in an article
    if answer_tokens == ("a",) and "A" in answer:  # an option letter, which the article must not match
        prediction = re.sub(r"\ba (?=\w)", "", prediction)
    prediction_tokens = split_tokens(prediction, join_compounds)
    return _remove_articles(prediction_tokens, articles), _remove_articles(answer_tokens, articles)


def _remove_articles(tokens: tuple[str, ...], articles: frozenset[str]) -> list[str]:
    """Remove `articles` from all but the last token, which precedes no noun and so is not an article."""
    return [token for token in tokens[:-1] if token not in articles] + list(tokens[-1:])
