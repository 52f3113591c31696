"""Runs the fit, generate and score stages as cluster jobs. The submitting process loads no model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from uuid import uuid4

from cale_bench.cluster.submitter import JobArray, JobSpec, JobSubmitter, open_submitter
from cale_bench.core.component import has_stable_code_version
from cale_bench.core.settings import ClusterSettings, RunSettings
from cale_bench.engine.checkpoint import Checkpoint
from cale_bench.models.files import ModelFiles
from cale_bench.runner.cache_status import read_stored_fit
from cale_bench.runner.grid_writer import open_grid_writer
from cale_bench.runner.model_store import ModelStore
from cale_bench.runner.pipeline import fit_plan
from cale_bench.runner.plan import GridPlan, get_amateur_name_for_fit
from cale_bench.runner.scoring import ScorerManager
from cale_bench.runner.session import ModelSession
from cale_bench.runner.work_set import JOURNAL_DIRECTORY_NAME, WorkSet
from cale_bench.store.run import Run
from cale_bench.tasks.base import Task
from cale_bench.utils.errors import BenchError
from cale_bench.utils.progress import log_status
from cale_bench.workers.slurm_nodes import get_max_gpus_per_node, uses_gpus


def run_plans_on_cluster(plans: Sequence[GridPlan], scorer_manager: ScorerManager) -> None:
    """Submit jobs until the store has all results of `plans`.

    If a job fails, the work that does not depend on it is completed, and BenchError is raised afterwards.
    """
    _require_stable_code_versions(plans)
    models = _group_plans_by_model(plans, scorer_manager)
    with _open_model_submitter(models) as submitter:
        for fit_batch in _group_independent_fits(models):
            submitter.run_job_arrays(
                [model.create_fit_job_array(unfitted_plans) for model, unfitted_plans in fit_batch]
            )
        submitter.run_job_arrays([array for model in models for array in model.create_test_job_arrays()])
        submitter.run_job_arrays([array for model in models for array in model.create_scoring_job_arrays()])
        incomplete_models = [model for model in models if model.has_pending_work]
        if incomplete_models and not submitter.errors:
            model = incomplete_models[0]
            raise BenchError(
                f"the jobs of {model.name} ended, but some of their results are missing from "
                f"{model.store.directory}. out= must be on a file system that the nodes share. "
                "Run the same command to resume."
            )


def call_on_cluster[Result](
    name: str, function: Callable[[list[GridPlan]], Result], plans: list[GridPlan]
) -> Result:
    """Return `function(plans)`, computed in one job that requests the resources of the largest model."""
    scorer_manager = ScorerManager("cpu")
    models = _group_plans_by_model(plans, scorer_manager)
    for plan in plans:
        scorer_manager.fetch_scorers(plan.grid.dataset.value, plan.grid.settings.data_path)
    with _open_model_submitter(models) as submitter:
        for model in models:
            model.fetch_files()
        node_plans = [
            model.create_node_plan(plan) for plan in plans for model in models if model.has_plan(plan)
        ]
        checkpoints = [checkpoint for model in models for checkpoint in model.checkpoints]
        job_spec = JobSpec(
            name, partial(_run_with_verified_files, checkpoints, partial(function, node_plans))
        )
        largest_model = max(models, key=lambda model: model.store.checkpoint.max_gpu_count)
        results = submitter.run_job_arrays([largest_model.create_job_array([job_spec])])
    result: Result = results[name]
    return result


@dataclass
class ModelJobs:
    """Creates the jobs for the plans of one model."""

    plans: list[GridPlan]
    scorer_manager: ScorerManager
    has_pending_work: bool = False  # as of the last `_merge_journals`

    @property
    def store(self) -> ModelStore:
        return self.plans[0].store

    @property
    def settings(self) -> RunSettings:
        return self.plans[0].grid.settings

    @property
    def name(self) -> str:
        return self.store.checkpoint.name

    @property
    def cluster(self) -> ClusterSettings:
        assert self.plans[0].grid.cluster
        return self.plans[0].grid.cluster

    @cached_property
    def _worker_and_gpu_counts(self) -> tuple[int, int]:
        """The resources of one job. `workers` is reduced to the number of replicas that fit on a node."""
        worker_count = int(self.settings.workers)
        if not uses_gpus(self.cluster, self.settings.device):
            return worker_count, 0
        model_gpu_count = self.store.checkpoint.max_gpu_count
        node_gpu_count = get_max_gpus_per_node(self.cluster) or worker_count * model_gpu_count
        gpus_per_worker = min(model_gpu_count, node_gpu_count)
        worker_count = min(worker_count, node_gpu_count // gpus_per_worker)
        return worker_count, worker_count * gpus_per_worker

    @cached_property
    def node_settings(self) -> RunSettings:
        """The settings in a job. `device` is explicit, so that a job never falls back to the CPU."""
        worker_count, gpu_count = self._worker_and_gpu_counts
        return replace(self.settings, device="cuda" if gpu_count else "cpu", workers=worker_count)

    @cached_property
    def amateur_checkpoints(self) -> dict[str, Checkpoint]:
        return {
            name: checkpoint for plan in self.plans for name, checkpoint in plan.amateur_checkpoints.items()
        }

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.store.checkpoint, *self.amateur_checkpoints.values()]

    def has_plan(self, plan: GridPlan) -> bool:
        return any(plan is model_plan for model_plan in self.plans)

    def create_node_plan(self, plan: GridPlan) -> GridPlan:
        """Return `plan` as a job runs it: with the node's device and workers, and with no cluster."""
        settings = replace(
            plan.grid.settings, device=self.node_settings.device, workers=self.node_settings.workers
        )
        return replace(plan, grid=replace(plan.grid, settings=settings, cluster=None))

    def fetch_files(self) -> None:
        """Download the models' files before submission, because jobs run offline."""
        for checkpoint in self.checkpoints:
            checkpoint.files.fetch_tokenizer()
            checkpoint.files.fetch_weights()

    def create_job_array(self, job_specs: list[JobSpec], *, loads_model: bool = True) -> JobArray:
        """Unless `loads_model`, each job requests one worker and at most one GPU."""
        worker_count, gpu_count = self._worker_and_gpu_counts
        if not loads_model:
            worker_count = 1
            gpu_count = min(1, gpu_count)
        return JobArray(self.store.directory, job_specs, gpus_per_job=gpu_count, workers_per_job=worker_count)

    def list_unfitted_plans(self) -> list[GridPlan]:
        return [plan for plan in self.plans if read_stored_fit(plan) is None]

    def create_fit_job_array(self, plans: list[GridPlan]) -> JobArray:
        """Use one job for all `plans`, because datasets with the same fitting rows write the same files."""
        node_plans = [self.create_node_plan(plan) for plan in plans]
        job_spec = JobSpec(f"the fits of {self.name}", self._bind_session(partial(_fit_plans, node_plans)))
        return self.create_job_array([job_spec])

    def create_test_job_arrays(self) -> Iterator[JobArray]:
        """Yield an array of up to `cluster.shares` jobs for each fitted grid that has missing samples."""
        assigned_keys: set[str] = set()  # grids may overlap, as a subset does with its full dataset
        for plan, pending_work, _ in self._merge_journals():
            unassigned_work = pending_work.exclude_keys(assigned_keys)
            assigned_keys.update(unassigned_work.iterate_sample_keys())
            shards = unassigned_work.split_into_shards(self.cluster.shares)
            job_specs = [
                self._create_test_job(plan, shard, f"shard {number} of {len(shards)}")
                for number, shard in enumerate(shards, 1)
            ]
            if job_specs:
                yield self.create_job_array(job_specs)

    def _create_test_job(self, plan: GridPlan, shard: WorkSet, shard_name: str) -> JobSpec:
        journal_path = plan.grid_directory.absolute() / JOURNAL_DIRECTORY_NAME / f"{uuid4().hex}.jsonl"
        return JobSpec(
            name=f"{shard_name} of {self.name} on {plan.grid.dataset.name}",
            function=self._bind_session(partial(shard.write_journal, path=journal_path)),
            journal_path=journal_path,
            output_count=shard.output_count,
        )

    def create_scoring_job_arrays(self) -> Iterator[JobArray]:
        """Yield an array of one job if a complete cell has missing or stale scores."""
        cells = [
            (plan.grid.dataset.value, run)
            for plan, _, runs in self._merge_journals()
            for run in runs
            if run.record.complete
        ]
        if self.scorer_manager.has_stale_scores(cells):
            job_spec = JobSpec(f"the scorers of {self.name}", partial(_score_runs, cells, self.node_settings))
            yield self.create_job_array([job_spec], loads_model=False)

    def _merge_journals(self) -> Iterator[tuple[GridPlan, WorkSet, list[Run]]]:
        """Copy journals into cells, and yield each fitted plan with its pending work and its runs."""
        self.has_pending_work = False
        for plan in self.plans:
            stored_fit = read_stored_fit(plan)
            if stored_fit is None:
                self.has_pending_work = True
                continue
            rows, cells = stored_fit
            with open_grid_writer(plan, rows, cells) as writer:
                pending_work = writer.get_pending_work()
            if pending_work.variants_by_row:
                self.has_pending_work = True
            yield plan, pending_work, writer.runs

    def _bind_session(self, function: Callable[[ModelSession], None]) -> Callable[[], None]:
        """Return a job's function, which calls `function` with a session for this model."""
        self.fetch_files()
        run_in_session = partial(
            _run_in_session, self.store.checkpoint, self.amateur_checkpoints, self.node_settings, function
        )
        return partial(_run_with_verified_files, self.checkpoints, run_in_session)


def _group_plans_by_model(plans: Sequence[GridPlan], scorer_manager: ScorerManager) -> list[ModelJobs]:
    plans_by_store: dict[ModelStore, list[GridPlan]] = defaultdict(list)
    for plan in plans:
        plans_by_store[plan.store].append(plan)
    return [ModelJobs(model_plans, scorer_manager) for model_plans in plans_by_store.values()]


def _open_model_submitter(models: list[ModelJobs]) -> AbstractContextManager[JobSubmitter]:
    for model in models:
        log_status(f"Jobs run {model.name} on {model.node_settings.device} in {model.store.checkpoint.dtype}")
    return open_submitter(models[0].cluster, [model.store.directory for model in models])


def _group_independent_fits(models: list[ModelJobs]) -> Iterator[list[tuple[ModelJobs, list[GridPlan]]]]:
    """Yield batches of models with their unfitted plans. No two fits of a batch write the same file.

    Each batch is computed when it is requested, so it omits the fits that earlier batches stored.
    """
    remaining_models = list(models)
    while remaining_models:
        batch = []
        deferred_models = []
        batch_weights_keys: set[str] = set()
        for model in remaining_models:
            plans = model.list_unfitted_plans()
            if not plans:
                continue
            weights_keys = _get_measured_weights_keys(model, plans)
            if batch_weights_keys.isdisjoint(weights_keys):
                batch_weights_keys |= weights_keys
                batch.append((model, plans))
            else:
                deferred_models.append(model)
        yield batch
        remaining_models = deferred_models


def _get_measured_weights_keys(model: ModelJobs, plans: list[GridPlan]) -> set[str]:
    """Return the keys of the models that the fits of `plans` measure. A decoder may measure its amateur."""
    weights_keys = {model.store.checkpoint.weights_key}
    for decoder in (decoder for plan in plans for search in plan.searches for decoder in search.decoders):
        if amateur_name := get_amateur_name_for_fit(decoder):
            weights_keys.add(model.amateur_checkpoints[amateur_name].weights_key)
    return weights_keys


def _require_stable_code_versions(plans: Sequence[GridPlan]) -> None:
    for plan in plans:
        component_types: list[type] = [type(plan.grid.dataset.value)]
        for cell in plan.grid.cells:
            component_types += [type(cell.method.value), type(cell.decoder.value)]
        for component_type in component_types:
            if not has_stable_code_version(component_type):
                raise BenchError(
                    f"{component_type.__name__} is defined in a script, notebook or function, so jobs cannot "
                    "identify its stored fits. Move it to a module, or leave out cluster=."
                )


# The functions below run in a job.


def _run_with_verified_files[Result](checkpoints: list[Checkpoint], function: Callable[[], Result]) -> Result:
    """Raise BenchError if a checkpoint was overwritten while the job was queued, which may take days."""
    for checkpoint in checkpoints:
        files = checkpoint.files
        revision = files.directory.name if files.is_on_hub else "main"  # a snapshot is named by its commit
        if ModelFiles.from_path((files.adapter or files).path, revision).version != files.version:
            raise BenchError(f"the files of {checkpoint.name} changed after the command started.")
    return function()


def _run_in_session(
    checkpoint: Checkpoint,
    amateur_checkpoints: dict[str, Checkpoint],
    settings: RunSettings,
    function: Callable[[ModelSession], None],
) -> None:
    with ModelSession(checkpoint, settings, ScorerManager(settings.device)) as session:
        session.add_amateurs(amateur_checkpoints)
        function(session)


def _fit_plans(plans: list[GridPlan], session: ModelSession) -> None:
    error_messages = []
    for plan in plans:
        try:
            fit_plan(plan, session)
        except BenchError as error:  # the other datasets can still be fitted and tested
            error_messages.append(str(error))
    if error_messages:
        raise BenchError("\n".join(dict.fromkeys(error_messages)))


def _score_runs(cells: list[tuple[Task, Run]], settings: RunSettings) -> None:
    scorer_manager = ScorerManager(settings.device)
    for task, _ in cells:
        scorer_manager.fetch_scorers(task, settings.data_path)
    scorer_manager.score_runs(cells)
    scorer_manager.raise_failures()
