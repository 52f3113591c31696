"""Recomputes the predictions and scores of stored runs from their stored outputs."""

from collections.abc import Sequence
from pathlib import Path

from cale_bench.config.composer import Composer
from cale_bench.config.stored_tasks import load_stored_tasks
from cale_bench.core.settings import RunSettings
from cale_bench.runner.scoring import ScorerManager, rescore_run
from cale_bench.store.run import Run


def rescore_stored_runs(runs: Sequence[Run], composer: Composer, settings: RunSettings) -> ScorerManager:
    """Rescore the complete runs among `runs` in place, with any scorers that `composer` selects.

    Scorer failures are deferred, so that the other scores can be reported first. Call `raise_failures`
    on the result to raise them.
    """
    complete_runs = [run for run in runs if run.record.complete]
    tasks = load_stored_tasks(complete_runs, composer)
    task_run_pairs = list(zip(tasks, complete_runs, strict=True))
    scorer_manager = ScorerManager(settings.device)
    for task, run in task_run_pairs:
        data_path = settings.data_path
        if not data_path and run.record.config.data_dir:
            data_path = Path(run.record.config.data_dir).expanduser()
        scorer_manager.fetch_scorers(task, data_path)
        rescore_run(task, run)
    scorer_manager.score_runs(task_run_pairs, force=True)
    return scorer_manager
