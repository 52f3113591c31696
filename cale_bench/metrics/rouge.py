"""ROUGE scores, computed with the `rouge-score` package."""

from functools import cache
from typing import Any


@cache
def _get_rouge_scorer(rouge_type: str, use_stemmer: bool) -> Any:
    from rouge_score import rouge_scorer, tokenizers

    # This is the default tokenizer. If none is passed, the library logs a message, and that call configures
    # the root logger.
    tokenizer = tokenizers.DefaultTokenizer(use_stemmer=use_stemmer)
    return rouge_scorer.RougeScorer([rouge_type], tokenizer=tokenizer)


def compute_rouge_l(prediction: str, summary: str) -> float:
    """Return the summary-level ROUGE-L F1 without stemming, as in DeCoRe's code.

    A sentence ends at a newline or at " . ".
    """
    scorer = _get_rouge_scorer("rougeLsum", use_stemmer=False)
    scores = scorer.score(summary.replace(" . ", ".\n"), prediction.replace(" . ", ".\n"))
    return float(scores["rougeLsum"].fmeasure)


def compute_rouge_1_recall(prediction: str, answer: str) -> float:
    """Return the fraction of the stemmed words of `answer` that occur in `prediction`."""
    scores = _get_rouge_scorer("rouge1", use_stemmer=True).score(answer, prediction)
    return float(scores["rouge1"].recall)
