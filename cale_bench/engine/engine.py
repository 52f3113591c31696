"""The continuous batching loop, and recovery from out-of-memory errors.

Each iteration admits waiting jobs within the budget, runs one step for all, and removes finished jobs.
"""

import logging
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from weakref import WeakSet

import torch

from cale_bench.engine.attention import varlen as varlen_attention
from cale_bench.engine.attention.tiled import TiledAttention
from cale_bench.engine.budget import (
    compute_default_batch_tokens,
    compute_default_kv_bytes,
    compute_default_reserve_bytes,
    get_bytes_per_token,
)
from cale_bench.engine.cost import TokenCounter
from cale_bench.engine.cuda_graphs import PiecewiseGraphRunner
from cale_bench.engine.devices.memory import call_catching_oom, format_bytes
from cale_bench.engine.jobs import Job
from cale_bench.engine.kv_cache import KVPool, get_slot_bytes
from cale_bench.engine.model import FastPath, Model, Shard
from cale_bench.engine.model_runner import Kernels, run_forward_pass
from cale_bench.engine.sampler import SelectedToken, select_next_tokens
from cale_bench.engine.scheduler import Scheduler, SequencesByJob
from cale_bench.utils.errors import BenchError

# A step admits this many times `batch_tokens` of prefill. That fills the batches of the first stages too,
# in which variants still share their tokens.
CHUNKS_PER_STEP = 4

_engines_with_cache: "WeakSet[Engine]" = WeakSet()


def release_caches() -> None:
    """Free the KV cache of every engine.

    On a GPU a cache takes most of the free memory, which new weights or another engine's cache may need.
    """
    while _engines_with_cache:
        del _engines_with_cache.pop().pools
        torch.cuda.empty_cache()


def select_kernels(shard: Shard) -> Kernels:
    """Return the fastest kernels that the shard's device supports and `model.fallbacks` does not disable."""
    model = shard.model
    use_cuda_graphs = shard.device.type == "cuda" and FastPath.CUDA_GRAPHS not in model.fallbacks
    use_fused_attention = (
        varlen_attention.is_supported(model, shard.device) and FastPath.FUSED_ATTENTION not in model.fallbacks
    )
    return Kernels(
        run_block=PiecewiseGraphRunner(shard).run_block if use_cuda_graphs else model.run_block,
        attention_class=varlen_attention.VarlenAttention if use_fused_attention else TiledAttention,
    )


class Engine:
    """Runs jobs on a model with continuous batching.

    `batch_tokens` limits the tokens in one call of a block, and `kv_bytes` limits the KV cache over all
    devices. Both are halved after each out-of-memory error.
    """

    def __init__(self, model: Model, *, batch_tokens: int | None = None, kv_bytes: int | None = None) -> None:
        release_caches()
        self.model = model
        self.models = [model]
        self.kv_bytes = kv_bytes
        self.get_kernels = cache(select_kernels)
        self.batch_tokens = batch_tokens or compute_default_batch_tokens(model)
        self._has_warned_of_oom = False

    def add_model(self, model: Model) -> None:
        """Allow `model` as the value of `Stream.model`."""
        release_caches()
        self.models.append(model)

    @cached_property
    def pools(self) -> dict[Shard, KVPool]:
        """The KV pool of each shard. Their total size is halved until they can be allocated.

        They are kept between runs, since a GPU's allocator may split a freed block and then fail to allocate
        one of the same size.
        """
        release_caches()
        total_bytes = self.kv_bytes or compute_default_kv_bytes(self.models)
        while True:
            pools = call_catching_oom(partial(self._allocate_pools, total_bytes))
            if pools is not None:
                _engines_with_cache.add(self)
                return pools
            if total_bytes == 1:
                raise BenchError(
                    "out of memory: the weights leave no memory for the KV cache. "
                    "Use another device=, or increase model.gpus=."
                )
            total_bytes //= 2
            self.kv_bytes = total_bytes

    def _allocate_pools(self, total_bytes: int) -> dict[Shard, KVPool]:
        bytes_per_token = get_bytes_per_token(self.models)
        total_bytes_per_token = sum(bytes_per_token.values())
        total_reserve_bytes = 0 if self.kv_bytes else compute_default_reserve_bytes(self.model)
        pools = {}
        for shard, shard_bytes in bytes_per_token.items():
            budget_bytes = (total_bytes + total_reserve_bytes) * shard_bytes // total_bytes_per_token
            reserve_bytes = total_reserve_bytes * shard_bytes // total_bytes_per_token
            pools[shard] = KVPool(shard, budget_bytes, reserve_bytes)
        return pools

    def run(self, rows: Iterable[Sequence[Job]]) -> Iterator[Job]:
        """Yield jobs as they finish. `rows` is consumed lazily, as its jobs are admitted.

        A row is a group of jobs that have prompts in common. They are admitted together if the budget allows.
        Consecutive rows share their common prefix, so sort the rows by prompt. Only one run may be active.
        """
        while True:
            unfinished_rows = yield from self._run_until_oom(rows)
            if unfinished_rows is None:
                return
            rows = unfinished_rows
            self.halve_budgets()

    def halve_budgets(self) -> None:
        """Halve `batch_tokens` and `kv_bytes`. This frees the KV cache, so no run may be using it."""
        self.batch_tokens = max(1, self.batch_tokens // 2)
        self.get_kernels.cache_clear()
        release_caches()
        self.kv_bytes = max(1, (self.kv_bytes or compute_default_kv_bytes(self.models)) // 2)
        if not self._has_warned_of_oom:
            self._has_warned_of_oom = True
            logging.getLogger(__name__).warning("Out of memory. Retrying with smaller batches.")

    def _run_until_oom(
        self, rows: Iterable[Sequence[Job]]
    ) -> Generator[Job, None, Iterator[Sequence[Job]] | None]:
        """Yield finished jobs. Return the unfinished rows after an out-of-memory error, and otherwise None.

        The unfinished jobs keep the tokens that they have generated.
        """
        pools = self.pools
        for pool in pools.values():
            pool.free_unreferenced_slots([])  # the previous run may not have finished
        scheduler = Scheduler(rows, self.model, pools, step_tokens=CHUNKS_PER_STEP * self.batch_tokens)
        running: SequencesByJob = {}
        while True:
            scheduler.admit_jobs(running)
            if not running:
                return None
            selected_tokens = call_catching_oom(partial(self._run_step, pools, running))
            if selected_tokens is None:
                self._raise_if_budgets_are_minimal(pools, running)
                return scheduler.get_unfinished_rows(running)
            for job, token, score in selected_tokens:
                job.accept_token(token, score)
            for job in list(running):
                if job.stop:
                    scheduler.remove_job(running, job)
                    yield job
                else:
                    for sequence in running[job]:
                        sequence.append_token(job.tokens[-1])
                    if any(sequence.has_stale_cache for sequence in running[job]):
                        scheduler.preempt_job(running, job)

    def _run_step(self, pools: dict[Shard, KVPool], running: SequencesByJob) -> list[SelectedToken]:
        for model in dict.fromkeys(self.models):
            sequences = [
                sequence
                for job_sequences in running.values()
                for sequence in job_sequences
                if sequence.model is model
            ]
            if sequences:
                with model.use_engine_attention():
                    run_forward_pass(pools, self.get_kernels, sequences, self.batch_tokens)
        with torch.inference_mode():
            return select_next_tokens(running, max_row_count=max(1, self.batch_tokens // 16))

    def _raise_if_budgets_are_minimal(self, pools: dict[Shard, KVPool], running: SequencesByJob) -> None:
        """Raise BenchError if halving cannot help: one job, one token per batch, and no unneeded slots."""
        job, *other_jobs = running
        if other_jobs or self.batch_tokens > 1:
            return
        counter = TokenCounter(self.model)
        counter.add_job(job)
        slot_counts = counter.slot_counts
        if any(pools[shard].slot_budget > max(1, count) for shard, count in slot_counts.items()):
            return
        required_bytes = sum(count * get_slot_bytes(shard.model) for shard, count in slot_counts.items())
        raise BenchError(
            f"out of memory on {job.name} alone, which needs {format_bytes(required_bytes)} of KV cache in "
            "addition to the weights. Shorten it, or use a device= with more memory. Finished rows are kept."
        )
