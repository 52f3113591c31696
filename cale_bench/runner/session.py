"""Owns a model's lifetime: loads it on first use, in this process or in workers, and unloads it."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self

from cale_bench.core.settings import RunSettings
from cale_bench.engine.checkpoint import Checkpoint
from cale_bench.engine.devices.selection import resolve_device
from cale_bench.runner.scoring import ScorerManager
from cale_bench.runner.variant import Variant
from cale_bench.tasks.base import Row, Task
from cale_bench.versioning.setting_files import verify_results
from cale_bench.workers.placement import build_worker_environments

if TYPE_CHECKING:
    from cale_bench.runner.inference import InferenceRunner
    from cale_bench.workers.pool import WorkerPool

CHECK_ROW_COUNT = 4  # dataset rows that provide real inputs for the check of user-defined components

# Yields a value for each row and item. With workers it runs in another process, so it must be picklable.
type MeasureFunction[Item] = Callable[
    [InferenceRunner, Task, Mapping[Row, Sequence[Item]]], Iterator[tuple[Row, Item, Any]]
]


class CacheMissError(Exception):
    """A fit needs a measurement that is not stored, and there is no session to compute it.

    Only `cache_status` runs fits without a session, and catches this.
    """


def require_session(session: ModelSession | None) -> ModelSession:
    if session is None:
        raise CacheMissError
    return session


@dataclass
class ModelSession:
    """One model, its amateurs and its workers. Torch and the weights load at the first measurement."""

    checkpoint: Checkpoint
    settings: RunSettings
    scorer_manager: ScorerManager
    amateur_sessions: dict[str, ModelSession] = field(default_factory=dict)
    main_session: ModelSession | None = field(default=None, repr=False)  # set only in an amateur's session
    load_seconds: float = field(default=0.0, init=False)  # in this process, for the model and its amateurs
    # Checked before the next measurement, so that an invalid decoder is rejected before a fit that omits it.
    planned_variants: tuple[Task, list[Variant]] | None = field(default=None, init=False)
    _worker_pool: WorkerPool | None = field(default=None, init=False, repr=False, compare=False)
    _inference_runner: InferenceRunner | None = field(default=None, init=False, repr=False, compare=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unload_models()

    def add_amateurs(self, checkpoints: dict[str, Checkpoint]) -> None:
        for name, checkpoint in checkpoints.items():
            if name not in self.amateur_sessions:
                self.amateur_sessions[name] = ModelSession(
                    checkpoint, self.settings, self.scorer_manager, main_session=self
                )

    def run_measurement[Item](
        self, measure: MeasureFunction[Item], task: Task, work: Mapping[Row, Sequence[Item]]
    ) -> Iterator[tuple[Row, Item, Any]]:
        """Run `measure` on `work`, in this process or in workers. An amateur uses its main model's pool."""
        if not work:
            return iter(())
        if self.planned_variants:
            # Every worker checks with the same rows, so that none stores outputs that another rejects.
            check_rows = list(work)[:CHECK_ROW_COUNT]
            measure = partial(_check_and_measure, *self.planned_variants, check_rows, measure)
        main_session = self.main_session or self
        worker_pool = main_session.worker_pool
        if worker_pool is None:
            return verify_results(measure(self.inference_runner, task, work))
        measure_shard = partial(
            _measure_in_worker,
            checkpoint=main_session.checkpoint,
            # With a resolved device, a worker that cannot use its GPU fails and does not fall back to a CPU.
            settings=replace(main_session.settings, device=resolve_device(main_session.settings.device)),
            amateur_checkpoints={
                name: session.checkpoint for name, session in main_session.amateur_sessions.items()
            },
            amateur_name=self.checkpoint.name if self.main_session else None,
            measure=measure,
            task=task,
        )
        return verify_results(worker_pool.run_measurement(measure_shard, work))

    @property
    def worker_pool(self) -> WorkerPool | None:
        """The pool, which is created on first use. None if measurements run in this process."""
        if self._worker_pool is None and len(self._worker_environments) > 1:
            from cale_bench.workers.pool import WorkerPool

            self._worker_pool = WorkerPool(self._worker_environments)
        return self._worker_pool

    @cached_property
    def _worker_environments(self) -> list[dict[str, str]]:
        return build_worker_environments(self.settings, self.checkpoint.max_gpu_count)

    @property
    def inference_runner(self) -> InferenceRunner:
        """The model in this process, which is loaded on first use."""
        if self._inference_runner is None:
            start_time = perf_counter()  # before the import, which loads torch
            from cale_bench.runner.inference import InferenceRunner

            self._inference_runner = InferenceRunner(
                self.checkpoint, self.settings, lambda name: self.amateur_sessions[name].inference_runner
            )
            (self.main_session or self).load_seconds += perf_counter() - start_time
        return self._inference_runner

    def unload_models(self) -> None:
        """Stop the workers, and free the memory of the model and its amateurs."""
        worker_pool = self._worker_pool
        self._worker_pool = None
        if worker_pool is not None:
            worker_pool.stop_workers()
        sessions = [self, *self.amateur_sessions.values()]
        if any(session._inference_runner is not None for session in sessions):
            import torch

            for session in sessions:
                session._inference_runner = None
            gc.collect()
            torch.cuda.empty_cache()


def _check_and_measure[Item](
    test_task: Task,
    variants: list[Variant],
    check_rows: list[Row],
    measure: MeasureFunction[Item],
    runner: InferenceRunner,
    task: Task,
    work: Mapping[Row, Sequence[Item]],
) -> Iterator[tuple[Row, Item, Any]]:
    runner.select_check_rows(task, check_rows)
    runner.check_components(test_task, variants)
    return measure(runner, task, work)


def _measure_in_worker[Item](
    shard: Mapping[Row, Sequence[Item]],
    *,
    checkpoint: Checkpoint,
    settings: RunSettings,
    amateur_checkpoints: dict[str, Checkpoint],
    amateur_name: str | None,
    measure: MeasureFunction[Item],
    task: Task,
) -> Iterator[tuple[Row, Item, Any]]:
    """Run `measure` with the amateur `amateur_name`, or with the main model if that is None."""
    session = _get_worker_session(checkpoint, settings)
    session.add_amateurs(amateur_checkpoints)
    if amateur_name:
        session = session.amateur_sessions[amateur_name]
    return measure(session.inference_runner, task, shard)


@cache
def _get_worker_session(checkpoint: Checkpoint, settings: RunSettings) -> ModelSession:
    """The session is cached, so that a worker keeps its model loaded between shards."""
    return ModelSession(checkpoint, settings, ScorerManager(settings.device))
