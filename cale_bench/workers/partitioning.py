"""Partitions rows into shards. All items of a row are in one shard, so they still share computation."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from cale_bench.tasks.base import Row

# Approximates a tokenizer. A character count would underestimate the cost of a table relative to prose.
TOKEN_PATTERN = re.compile(r"[A-Za-z]{1,8}|\S")
TEMPLATE_TOKEN_COUNT = 50  # the approximate length of a prompt's template and its answer


def partition_rows[Item](
    work: Mapping[Row, Sequence[Item]], max_shard_count: int
) -> list[dict[Row, Sequence[Item]]]:
    """Return at most `max_shard_count` non-empty shards of approximately equal cost.

    Rows are grouped by passage. In order of decreasing cost, each group goes to the shard with the lowest
    cost. A group is split only where it would take that shard above the mean cost.
    """
    row_costs = {row: len(items) * estimate_token_count(row) for row, items in work.items()}
    rows_by_passage: dict[str, list[Row]] = defaultdict(list)
    for row in work:
        rows_by_passage[row.context or row.question].append(row)
    shards: list[dict[Row, Sequence[Item]]] = [{} for _ in range(min(max_shard_count, len(work)))]
    shard_costs = [0] * len(shards)
    mean_shard_cost = sum(row_costs.values()) / max_shard_count
    for rows in sorted(rows_by_passage.values(), key=lambda rows: -sum(row_costs[row] for row in rows)):
        shard_index = shard_costs.index(min(shard_costs))
        for row in rows:
            if shard_costs[shard_index] + row_costs[row] > mean_shard_cost:
                shard_index = shard_costs.index(min(shard_costs))
            shards[shard_index][row] = work[row]
            shard_costs[shard_index] += row_costs[row]
    return [shard for shard in shards if shard]


def estimate_token_count(row: Row) -> int:
    """Return the approximate length of the row's prompt and answer, without a tokenizer."""
    return TEMPLATE_TOKEN_COUNT + sum(
        len(TOKEN_PATTERN.findall(text)) for text in (row.context, row.question, *row.choices)
    )
