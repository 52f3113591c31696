"""Upper bounds on the computation and the KV slots of jobs that run together.

One token at one block is the unit of computation, and also occupies one KV slot.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence

from cale_bench.engine.edits import Edit
from cale_bench.engine.jobs import Job, Tokens
from cale_bench.engine.model import Model, Shard
from cale_bench.engine.sequence import count_blocks


def estimate_passes_per_token(job: Job, model: Model) -> float:
    """Return the cost of one more token of `job`, in the units of `TokenCounter.count_token_passes`."""
    passes = []
    for stream in job.streams:
        stream_model = stream.model or model
        depth, _ = count_blocks(stream.edits, stream_model.depth)
        passes.append(
            depth / stream_model.depth * stream_model.block_parameter_count / model.block_parameter_count
        )
    return sum(passes)


class TokenCounter:
    """Counts the KV slots that jobs need in each shard. A prompt's unedited blocks are counted once."""

    def __init__(self, model: Model, lookahead_tokens: int = sys.maxsize) -> None:
        self.model = model  # for streams whose `model` is None
        self.lookahead_tokens = lookahead_tokens  # limit on the future tokens that are counted per job
        self.slot_counts: Counter[Shard] = Counter()
        # For each prompt, the number of unedited blocks that are already counted.
        self._shared_block_counts: dict[tuple[Model, Tokens], int] = {}
        self._counted_prompts: set[tuple[Model, Tokens, tuple[Edit, ...]]] = set()

    @classmethod
    def count_token_passes(cls, jobs: Iterable[Job], model: Model) -> float:
        """Return the cost of `jobs`, where one token through all blocks of `model` costs 1.

        The cost of another model's tokens is scaled by the ratio of the parameter counts.
        """
        counter = cls(model)
        for job in jobs:
            counter.add_job(job)
        return sum(
            slot_count / shard.model.depth * shard.model.block_parameter_count / model.block_parameter_count
            for shard, slot_count in counter.slot_counts.items()
        )

    def add_job(self, job: Job, cached_lengths: Sequence[int] | None = None) -> None:
        """Count the slots of `job`, except for the first `cached_lengths[i]` tokens of its stream i."""
        for index, stream in enumerate(job.streams):
            model = stream.model or self.model
            depth, unedited_depth = count_blocks(stream.edits, model.depth)
            new_token_count = job.get_max_length(stream) - len(stream.prompt)
            if not job.continuation:
                new_token_count = min(new_token_count, len(job.tokens) + self.lookahead_tokens)
            self._add_slots(model, 0, depth, new_token_count)

            if (model, stream.prompt, stream.edits) not in self._counted_prompts:
                self._counted_prompts.add((model, stream.prompt, stream.edits))
                counted_depth = self._shared_block_counts.get((model, stream.prompt), 0)
                self._shared_block_counts[model, stream.prompt] = max(counted_depth, unedited_depth)
                cached_length = cached_lengths[index] if cached_lengths else 0
                first_block = min(counted_depth, unedited_depth)
                self._add_slots(model, first_block, depth, len(stream.prompt) - cached_length)

    def _add_slots(self, model: Model, first_block: int, depth: int, token_count: int) -> None:
        for shard in model.shards:
            self.slot_counts[shard] += token_count * shard.count_overlapping_blocks(first_block, depth)
