"""Implements `dataset.shots`, the number of demonstrations in each prompt."""

from dataclasses import replace

from cale_bench.tasks.base import DatasetSplits, Row, Task
from cale_bench.tasks.data.rows import shuffle_rows
from cale_bench.utils.errors import BenchError


def add_few_shot_examples(dataset_name: str, task: Task, splits: DatasetSplits, seed: int) -> DatasetSplits:
    """Return `splits` with `task.shots` demonstrations on each row.

    The protocol's demonstrations come first. Any others are sampled from the rows, and their groups are
    removed from both splits, so that they are neither tested nor fitted on.
    """
    if task.shots is None or not splits.test:
        return splits
    protocol_demos = splits.test[0].demos[: task.shots]
    source_rows = splits.test if splits.validation is None else splits.validation
    # One row for each group, from the end of the shuffled order. `limit` and `validation` use its start.
    rows_by_group = {row.group: row for row in reversed(shuffle_rows(source_rows, seed))}
    missing_count = task.shots - len(protocol_demos)
    if missing_count > 0 and missing_count >= len(rows_by_group):
        max_shots = len(protocol_demos) + len(rows_by_group) - 1
        raise BenchError(
            f"dataset.shots={task.shots}, but {dataset_name} provides at most {max_shots} demonstrations."
        )
    few_shot_rows = list(rows_by_group.values())[:missing_count]
    few_shot_groups = {row.group for row in few_shot_rows}
    demos = protocol_demos + tuple(map(task.format_demonstration, few_shot_rows))

    def attach_demos(rows: list[Row]) -> list[Row]:
        return [replace(row, demos=demos) for row in rows if row.group not in few_shot_groups]

    test = attach_demos(splits.test)
    validation = None if splits.validation is None else attach_demos(splits.validation)
    notes = list(splits.notes)
    removed_count = len(splits.test) - len(test)
    if removed_count:
        notes.append(
            f"Not tested, because the demonstrations ask their questions: {removed_count} of the rows."
        )
    return replace(splits, test=test, validation=validation, notes=notes, few_shot_rows=few_shot_rows)
