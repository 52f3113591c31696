"""Retrieval heads (Wu et al. 2024): the heads that attend to a needle's token while the model copies it.

At each decoding step, a head scores 1 / (the answer's length in tokens) if its most attended position is in
the needle's answer and holds the token that is generated. The needles and the filler are not the authors'.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from cale_bench.core.fit import FitData, FitModel
from cale_bench.decoders.decore.needles import Needles
from cale_bench.engine.architectures import Shape
from cale_bench.engine.checkpoint import Checkpoint
from cale_bench.engine.edits import Unit
from cale_bench.engine.jobs import Tokens
from cale_bench.tasks.base import Row, Task
from cale_bench.utils.files import read_json

CACHE_VERSION = 1
RECALL_THRESHOLD = 0.5  # a needle counts as retrieved if the answer's ROUGE-1 recall is above this


def load_published_heads(checkpoint: Checkpoint) -> list[Unit] | None:
    """Return the authors' top 100 heads for a model that is given by its name or its hub id."""
    shape = [checkpoint.depth, checkpoint.shape.heads]
    for entry in read_json(Path(__file__).with_name("retrieval_heads.json"))["models"]:
        if checkpoint.name in entry["names"] and shape == entry["shape"]:
            pairs = (pair.split("-") for pair in entry["heads"].split())
            return [(int(block), int(head)) for block, head in pairs]
    return None


def detect_heads(data: FitData, task: Needles, rows: Sequence[Row]) -> tuple[list[Unit], int]:
    """Return all heads by descending retrieval score, and the number of needles that were retrieved."""
    trials = data.measure_rows(f"retrieval-{CACHE_VERSION}", _run_trials, rows, task)
    return rank_heads(trials, data.checkpoint.shape)


def rank_heads(trials: list[dict[str, Any]], shape: Shape) -> tuple[list[Unit], int]:
    """Rank on the trials that retrieved their needle, or on all trials if none did."""
    successful_trials = [trial for trial in trials if trial["recall"] > RECALL_THRESHOLD]
    total_scores: dict[Unit, float] = dict.fromkeys(product(range(shape.depth), range(shape.heads)), 0)
    for trial in successful_trials or trials:
        for block, head, score in trial["scores"]:
            total_scores[block, head] += score
    return sorted(total_scores, key=lambda head: -total_scores[head]), len(successful_trials)


def _run_trials(runner: FitModel, task: Task, rows: Sequence[Row]) -> Iterator[tuple[Row, dict[str, Any]]]:
    """Generate the answers in batches, and then read the attention weights of one row at a time."""
    assert isinstance(task, Needles)
    tokenizer = runner.get_tokenizer(task)
    filled_rows = task.fill_contexts(
        rows, lambda text: tokenizer.count_answer_tokens("", text, standalone=True)
    )
    original_rows = dict(zip(filled_rows, rows, strict=True))
    title = f"Detecting retrieval heads of {runner.checkpoint.name}"
    for row, sample in runner.generate_unmodified(task, filled_rows, title):
        head_scores = _score_heads(runner, task, row, sample["tokens"]) if sample["tokens"] else []
        yield original_rows[row], {"recall": sample["scores"]["recall"], "scores": head_scores}


def _score_heads(runner: FitModel, task: Task, row: Row, new_tokens: list[int]) -> list[list[float]]:
    """Return [block, head, the fraction of the needle's answer that it copied], for nonzero fractions."""
    import torch

    from cale_bench.engine.eager_forward import ForwardTrace

    prompt, _ = runner.encode_prompts(task, row, include_no_context=False)
    start, end = _find_answer_span(runner, task, row, prompt)
    trace = ForwardTrace(runner.model, (*prompt, *new_tokens[:-1]))
    # [blocks, heads, steps]
    attended_positions = torch.stack(trace.top_attended_positions)[..., -len(new_tokens) :].cpu()
    is_in_answer = (attended_positions >= start) & (attended_positions < end)
    is_same_token = torch.tensor([*prompt, *new_tokens])[attended_positions] == torch.tensor(new_tokens)
    copy_counts = (is_in_answer & is_same_token).sum(-1)
    return [
        [block, head, int(copy_counts[block, head]) / (end - start)]
        for block, head in copy_counts.nonzero().tolist()
    ]


def _find_answer_span(runner: FitModel, task: Task, row: Row, prompt: Tokens) -> tuple[int, int]:
    """Return the token range in which `prompt` differs from a prompt with another answer in its needle."""
    from cale_bench.engine.sequence import get_common_prefix_length

    other_row = replace(row, context=row.context.replace(row.answers[0], "X"))
    prompt_ids = np.array(prompt)
    other_ids = np.array(runner.get_tokenizer(task).encode(task.build_conversation(other_row)))
    start = get_common_prefix_length(prompt_ids, other_ids)
    end = len(prompt) - get_common_prefix_length(prompt_ids[::-1], other_ids[::-1])
    return start, end
