"""IRCAN's neuron selection: each validation row votes for the neurons with the largest attribution."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from cale_bench.core.fit import FitData, FitModel
from cale_bench.engine.edits import Unit
from cale_bench.utils.errors import BenchError
from cale_bench.utils.number_format import format_count
from cale_bench.utils.progress import create_progress_bar, log_status

if TYPE_CHECKING:
    from torch import Tensor

    from cale_bench.engine.engine import Engine
    from cale_bench.tasks.base import Row, Task

CACHE_VERSION = 1


def rank_neurons(data: FitData, rows: Sequence[Row], step_count: int) -> list[Unit]:
    """Return the neurons that any of `rows` votes for, in descending order of votes."""
    votes = data.measure_rows(
        f"attribution-{CACHE_VERSION}-{step_count}", partial(_measure_votes, step_count=step_count), rows
    )
    neurons = rank_by_votes(votes)
    if not neurons:
        raise BenchError("IRCAN found no neuron with a positive attribution. Use another fit.dataset.")
    return neurons


def rank_by_votes(votes: Sequence[Sequence[Sequence[int]]]) -> list[Unit]:
    """Rank neurons by their count in `votes`, each row's (block, neuron) pairs. Ties go to the first."""
    vote_counts = Counter((block, neuron) for row_votes in votes for block, neuron in row_votes)
    return [neuron for neuron, _ in vote_counts.most_common()]


def _measure_votes(
    runner: FitModel, task: Task, rows: Sequence[Row], step_count: int
) -> Iterator[tuple[Row, list[Unit]]]:
    """Yield each row with the neurons that it votes for."""
    from cale_bench.engine.layers.optimized import use_differentiable_layers
    from cale_bench.methods.ircan.attribution import compute_attribution, select_top_neurons

    tokenizer = runner.get_tokenizer(task)
    engine = runner.engine
    log_status(f"Attributing to neurons: {format_count(len(rows), 'row')}")
    with use_differentiable_layers(runner.model), create_progress_bar(len(rows), "rows") as progress_bar:
        for row in rows:
            prompt, no_context = runner.encode_prompts(task, row, include_no_context=True)
            # A leading whitespace token of the answer is appended to both prompts, and is not scored.
            *answer_prefix, answer_token = tokenizer.encode_answer_prefix(
                task.format_user_turn(row), task.format_target(row)
            )
            attribute_row = partial(
                compute_attribution,
                runner.model,
                (*prompt, *answer_prefix),
                (*no_context, *answer_prefix),
                answer_token,
                step_count,
            )
            yield row, select_top_neurons(_retry_with_smaller_batches(attribute_row, engine, row))
            progress_bar.update()


def _retry_with_smaller_batches(attribute_row: Callable[[int], Tensor], engine: Engine, row: Row) -> Tensor:
    """Return `attribute_row(max_batch_size)`, halving the budgets of `engine` until it fits in memory."""
    from cale_bench.engine.devices.memory import call_catching_oom

    while True:
        attribution = call_catching_oom(partial(attribute_row, engine.batch_tokens // 4))
        if attribution is not None:
            return attribution
        if engine.batch_tokens == 1:
            raise BenchError(
                f"out of memory attributing row {row.id}. Lower method.steps, or use another device=."
            )
        engine.halve_budgets()
