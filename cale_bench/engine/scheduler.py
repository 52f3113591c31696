"""Admission, preemption and prefix caching: which jobs run in the next step, and which slots they reuse."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby

from cale_bench.engine.cost import TokenCounter
from cale_bench.engine.jobs import Job, Tokens
from cale_bench.engine.kv_cache import Indices, KVPool
from cale_bench.engine.model import Model, Shard
from cale_bench.engine.sequence import SequenceState

SequencesByJob = dict[Job, list[SequenceState]]
RetainedSlots = list[tuple[KVPool, Indices]]

# Admission reserves slots for this many new tokens per job. Most jobs stop well before `max_new_tokens`.
LOOKAHEAD_TOKENS = 128
# A sweep reads every slot in use, so it is deferred until this fraction of them may be unreferenced.
MIN_RECLAIMABLE_FRACTION = 1 / 8


class Scheduler:
    """Admits `rows` in order while every pool has enough free slots, and preempts the newest jobs first.

    Admission for a step ends once its new work equals `step_tokens` tokens through every block.
    """

    def __init__(
        self, rows: Iterable[Sequence[Job]], model: Model, pools: Mapping[Shard, KVPool], step_tokens: int
    ) -> None:
        self.rows = (row for row in rows if row)
        self.model = model
        self.pools = pools
        self.max_step_slots = step_tokens * model.depth
        self.waiting_jobs: deque[Job] = deque()  # the jobs of one row that are not admitted yet
        self.preempted_jobs: list[Job] = []  # the newest job first
        # The newest sequence for each key, which is the most likely to share a prefix with the next row.
        self.prefix_sources: dict[Hashable, SequenceState] = {}
        # The sequences of a waiting row. They keep its cached prefixes after the source jobs have finished.
        self.retained_sequences: SequencesByJob = {}

    def admit_jobs(self, running: SequencesByJob) -> None:
        """Add jobs to `running`, after preempting running jobs if their next tokens do not all fit."""
        reserved_slots = Counter(
            {shard: self._reserve_decode_slots(running, pool) for shard, pool in self.pools.items()}
        )
        admitted_slots: Counter[Shard] = Counter()
        while admitted_slots.total() < self.max_step_slots:
            if not self.waiting_jobs:
                next_row = [self.preempted_jobs.pop()] if self.preempted_jobs else next(self.rows, ())
                self.waiting_jobs.extend(next_row)
            admitted, slot_counts = self._select_admissible_jobs(
                reserved_slots + admitted_slots, is_only_row=not running
            )
            if not admitted:
                break
            running.update(admitted)
            admitted_slots += slot_counts
            if admitted_slots and self.waiting_jobs:  # the rest of this row does not fit
                break
        self.prefix_sources = {
            _get_prefix_source_key(sequence, stream_index): sequence
            for sequences in running.values()
            for stream_index, sequence in enumerate(sequences)
        }

    def remove_job(self, running: SequencesByJob, job: Job) -> None:
        for sequence in running.pop(job):
            for shard in sequence.model.shards:
                self.pools[shard].reclaimable_slot_count += sequence.get_cached_slots(shard).size

    def preempt_job(self, running: SequencesByJob, job: Job) -> None:
        """Requeue `job`. It keeps its tokens, whose keys and values are recomputed when it resumes."""
        self.remove_job(running, job)
        self.preempted_jobs.append(job)

    def get_unfinished_rows(self, running: SequencesByJob) -> Iterator[Sequence[Job]]:
        """Return the unfinished jobs as rows, oldest first. The result holds no reference to the cache."""
        started_jobs = [*running, *reversed(self.preempted_jobs), *self.waiting_jobs]
        started_rows = [list(row) for _, row in groupby(started_jobs, lambda job: job.streams[0].prompt)]
        return chain(started_rows, self.rows)

    def _reserve_decode_slots(self, running: SequencesByJob, pool: KVPool) -> int:
        """Free slots in `pool` for the next token of every running job, preempting jobs if necessary.

        Return the number of slots that the remaining jobs need for their next LOOKAHEAD_TOKENS tokens.
        """
        while True:
            sequences = [
                sequence
                for job_sequences in running.values()
                for sequence in job_sequences
                if sequence.model is pool.model
            ]
            block_counts = [pool.shard.count_overlapping_blocks(0, sequence.depth) for sequence in sequences]
            required_count = sum(block_counts)
            used_count = pool.slot_budget - pool.free_slot_count
            if (
                pool.reclaimable_slot_count >= MIN_RECLAIMABLE_FRACTION * used_count
                or required_count > pool.free_slot_count
                or not sequences  # the next row runs alone, and may need the entire pool
            ):
                pool.free_unreferenced_slots(sequence.get_cached_slots(pool.shard) for sequence in sequences)
            if required_count <= pool.free_slot_count or len(running) <= 1:
                return sum(
                    block_count * min(LOOKAHEAD_TOKENS, sequence.slots.shape[1] - sequence.cached_length)
                    for block_count, sequence in zip(block_counts, sequences, strict=True)
                )
            while pool.reclaimable_slot_count < required_count - pool.free_slot_count and len(running) > 1:
                self.preempt_job(running, next(reversed(running)))

    def _select_admissible_jobs(
        self, reserved_slots: Counter[Shard], is_only_row: bool
    ) -> tuple[SequencesByJob, Counter[Shard]]:
        """Dequeue the waiting jobs that fit beside `reserved_slots`. Return them and their slot counts.

        A row is admitted entirely or not at all. Only a row that does not fit even alone is split.
        """
        row = {
            job: [SequenceState(stream, job, self.model) for stream in job.streams]
            for job in self.waiting_jobs
        }
        self._reuse_prefixes(row)
        self.retained_sequences = {}
        counter = TokenCounter(self.model, LOOKAHEAD_TOKENS)
        admitted: SequencesByJob = {}
        row_slots: RetainedSlots = []
        for job, sequences in row.items():
            job_slots = self._retain_cached_slots(sequences)
            row_slots += job_slots
            counter.add_job(job, [sequence.cached_length for sequence in sequences])
            must_admit = is_only_row and not admitted  # at least one job runs, even if it exceeds the budget
            if must_admit or self._can_allocate(
                reserved_slots + counter.slot_counts, use_reserve=is_only_row
            ):
                admitted[job] = sequences
            elif is_only_row:
                _release_retained_slots(job_slots)
                break
            else:
                # Each group of a split row would recompute the shared blocks, so the entire row waits.
                self._defer_row(row, row_slots, reserved_slots)
                return {}, Counter()
        for _ in admitted:
            self.waiting_jobs.popleft()
        return admitted, counter.slot_counts

    def _defer_row(
        self, row: SequencesByJob, row_slots: RetainedSlots, reserved_slots: Counter[Shard]
    ) -> None:
        """Retain the cached prefixes of a waiting row, unless the running jobs need those slots.

        `row_slots` are the slots that are already retained for the row.
        """
        row_slots = row_slots + self._retain_cached_slots(chain.from_iterable(row.values()))
        if self._can_allocate(reserved_slots, use_reserve=True):
            self.retained_sequences = row
        else:
            _release_retained_slots(row_slots)

    def _can_allocate(self, slot_counts: Counter[Shard], use_reserve: bool) -> bool:
        for shard, slot_count in slot_counts.items():
            pool = self.pools[shard]
            available_count = pool.free_slot_count
            if not use_reserve:
                available_count -= pool.reserve_slot_count
            if slot_count > available_count:
                return False
        return True

    def _retain_cached_slots(self, sequences: Iterable[SequenceState]) -> RetainedSlots:
        return [
            (self.pools[shard], self.pools[shard].retain_slots(sequence.get_cached_slots(shard)))
            for sequence in sequences
            for shard in sequence.model.shards
        ]

    def _reuse_prefixes(self, row: SequencesByJob) -> None:
        """Initialize the sequences of `row` with the prefixes that earlier steps left in the cache."""
        sources = [
            (sequence, self._find_prefix_source(job, stream_index, sequence))
            for job, sequences in row.items()
            for stream_index, sequence in enumerate(sequences)
        ]
        # Sequences share their unedited blocks only if their cached lengths are equal, so all variants of
        # a prompt use the minimum.
        prefix_lengths: dict[tuple[Model, Tokens], int] = {}
        for sequence, source in sources:
            key = sequence.model, sequence.stream.prompt
            length = sequence.get_cached_prefix_length(source) if source else 0
            prefix_lengths[key] = min(length, prefix_lengths.get(key, length))
        for sequence, source in sources:
            if source:
                sequence.reuse_prefix(source, prefix_lengths[sequence.model, sequence.stream.prompt])

    def _find_prefix_source(
        self, job: Job, stream_index: int, sequence: SequenceState
    ) -> SequenceState | None:
        """Return the retained or recently run sequence that has the longest cached prefix of `sequence`."""
        candidates = []
        if job in self.retained_sequences:
            candidates.append(self.retained_sequences[job][stream_index])
        newest_sequence = self.prefix_sources.get(_get_prefix_source_key(sequence, stream_index))
        if newest_sequence is not None:
            candidates.append(newest_sequence)
        return max(candidates, key=sequence.get_cached_prefix_length, default=None)


def _release_retained_slots(retained_slots: RetainedSlots) -> None:
    for pool, slots in retained_slots:
        pool.release_slots(slots)


def _get_prefix_source_key(sequence: SequenceState, stream_index: int) -> Hashable:
    """Return the key in `prefix_sources`. `stream_index` is the sequence's index in `Job.streams`."""
    return sequence.model, sequence.stream.edits, sequence.stream.summary, stream_index
