"""DeCoRe's fit: selects the heads to mask, from the authors' list or by detection."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from cale_bench.core.fit import FitCost, FitData, FitEstimator
from cale_bench.decoders.decore.needles import TEMPLATE_TOKEN_COUNT, Needles
from cale_bench.decoders.decore.retrieval_heads import detect_heads, load_published_heads
from cale_bench.engine.checkpoint import Checkpoint
from cale_bench.engine.edits import Unit
from cale_bench.utils.errors import BenchError

if TYPE_CHECKING:
    from cale_bench.decoders.decore.decoder import DeCoRe

PAPER_HEAD_COUNT = 50


def get_published_ranking(decoder: DeCoRe, checkpoint: Checkpoint) -> list[Unit] | None:
    return load_published_heads(checkpoint) if decoder.ranking == "auto" else None


def resolve_head_count(decoder: DeCoRe, checkpoint: Checkpoint) -> int:
    """Return the number of heads to mask. Raise if the published ranking is shorter than that."""
    head_count = checkpoint.shape.resolve_head_count("decoder.heads", decoder.heads, PAPER_HEAD_COUNT)
    ranking = get_published_ranking(decoder, checkpoint)
    if ranking and head_count > len(ranking):
        raise BenchError(
            f"decoder.heads={head_count}, but the published ranking has {len(ranking)} heads. "
            "Add decoder.ranking=detected."
        )
    return head_count


def create_needle_task(decoder: DeCoRe, checkpoint: Checkpoint) -> Needles:
    max_length = max(0, min(decoder.max_length, checkpoint.max_sequence_length - TEMPLATE_TOKEN_COUNT))
    return Needles(
        needles=decoder.needles, lengths=decoder.lengths, max_length=max_length, depths=decoder.depths
    )


def select_masked_heads[Subclass: DeCoRe](decoder: Subclass, data: FitData) -> Subclass:
    """Return `decoder` with `masked` set to the top heads of the published or the detected ranking."""
    head_count = resolve_head_count(decoder, data.checkpoint)
    rows = []
    ranking = get_published_ranking(decoder, data.checkpoint)
    origin = "from the authors' list"
    if not ranking:
        task = create_needle_task(decoder, data.checkpoint)
        rows = task.load_splits(None).test
        ranking, retrieved_count = data.memoize_result(task, lambda: detect_heads(data, task, rows))
        origin = f"detected on the {retrieved_count} of {len(rows)} needles that it retrieved"
        if not retrieved_count:
            origin = (
                f"ranked on {len(rows)} needles of which it retrieved none, "
                "so they may not be retrieval heads"
            )
    fitted = replace(decoder, heads=head_count, masked=tuple(ranking[:head_count]))
    note = f"{head_count} heads of {data.checkpoint.name}, {origin}"
    data.record_fit(fitted, rows, note, heads=fitted.masked)
    return fitted


def add_detection_cost(decoder: DeCoRe, estimator: FitEstimator) -> None:
    task = create_needle_task(decoder, estimator.checkpoint)

    def compute_cost() -> FitCost:
        """Each row runs twice: to generate its answer, and to read the attention weights."""
        token_count = sum(
            row.reference["length"] + TEMPLATE_TOKEN_COUNT for row in task.load_splits(None).test
        )
        return FitCost(batched_passes=token_count, eager_passes=token_count)

    estimator.add_cost(task, compute_cost)
