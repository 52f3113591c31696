"""Computes the metrics of stored samples.

If a scorer is unavailable or fails, its metrics are recorded as missing, and the outputs are unchanged.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import batched
from pathlib import Path
from typing import cast

from cale_bench.metrics.scorer import BatchScoreFunction, FetchedScorer, Scorer, Scores
from cale_bench.store.run import Run, StoredSamples
from cale_bench.store.schema import Sample
from cale_bench.tasks.base import Task
from cale_bench.utils.errors import BenchError, summarize_error
from cale_bench.utils.files import remove_temp_files
from cale_bench.utils.hashing import compute_digest
from cale_bench.utils.jsonl import append_record, read_records, truncate_partial_line
from cale_bench.utils.locking import hold_lock
from cale_bench.utils.number_format import format_count
from cale_bench.utils.progress import create_progress_bar

SCORER_BATCH_SIZE = 128  # in samples
SCORER_INPUT_KEYS = ("id", "prediction", "answers", "reference")


def finalize_run(task: Task, run: Run, samples: StoredSamples) -> None:
    """Store `samples` with their weights and their aggregate metrics, and mark `run` as complete."""
    run.save_as_complete(_add_sample_weights(samples, task.compute_sample_weights(samples)))


def _add_sample_weights(
    samples: Iterable[Sample], weights_by_metric: dict[str, list[float]]
) -> Iterator[Sample]:
    for sample, *sample_weights in zip(samples, *weights_by_metric.values(), strict=True):
        if sample_weights:
            sample.setdefault("weights", {}).update(zip(weights_by_metric, sample_weights, strict=True))
        yield sample


def rescore_run(task: Task, run: Run) -> None:
    """Recompute the predictions and the rule-based scores of `run`.

    A sample keeps the scores from scorers only if its prediction is unchanged.
    """

    def rescore_sample(sample: Sample) -> None:
        try:
            new_fields = task.score_sample(sample)
        except BenchError as error:
            raise BenchError(f"{run.samples_path}, row {sample['id']}: {error}") from error
        if new_fields.get("prediction") == sample.get("prediction"):
            new_fields["scores"] = sample["scores"] | new_fields["scores"]
        else:
            sample.pop("scored_by", None)
        sample.update(new_fields)

    with hold_lock(run.directory.parent):
        remove_temp_files(run.directory)
        run.reload_record()
        samples = run.get_updated_samples(rescore_sample)
        run.set_metric_names(task.metrics)
        finalize_run(task, run, samples)


class ScorerManager:
    """Fetches and runs scorers, which compute the metrics that need a model or other files."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.fetched_scorers: dict[Scorer, FetchedScorer] = {}
        self.unavailable_reasons: dict[Scorer, str] = {}
        self.failure_reasons: dict[Scorer, str] = {}

    def fetch_scorers(self, task: Task, data_dir: Path | None) -> None:
        """Fetch the files of each scorer of `task`, and print a warning for one that is unavailable."""
        for scorer in task.scorers:
            if scorer in self.fetched_scorers or scorer in self.unavailable_reasons:
                continue
            try:
                self.fetched_scorers[scorer] = scorer.fetch_files(data_dir)
            except BenchError as error:
                self.unavailable_reasons[scorer] = f"scorer unavailable: {summarize_error(error)}"
                print(
                    f"warning: {', '.join(scorer.metrics)} will be a dash; `cale-bench score` can add it "
                    f"later. Its scorer is unavailable: {' '.join(str(error).splitlines())}",
                    file=sys.stderr,
                )

    def load_scorer(self, task: Task, metric: str, data_dir: Path | None) -> BatchScoreFunction | None:
        """Return the function that computes `metric` for a fit, or None if `task` computes it itself.

        Raise BenchError if the scorer is unavailable, because the fit cannot continue without it.
        """
        for scorer in task.scorers:
            if metric in scorer.metrics:
                fetched_scorer = self.fetched_scorers.get(scorer) or scorer.fetch_files(data_dir)
                return fetched_scorer.load_score_function(self.device)
        return None

    def has_stale_scores(self, cells: Sequence[tuple[Task, Run]]) -> bool:
        """Return whether any sample has no score from the current version of a fetched scorer."""
        return any(
            self._is_stale(scorer, sample)
            for task, run in cells
            for scorer in self.fetched_scorers.keys() & task.scorers
            for sample in run.read_samples()
        )

    def score_runs(self, cells: Sequence[tuple[Task, Run]], *, force: bool = False) -> None:
        """Add missing and stale scores to `cells`. With `force`, recompute all of them.

        One scorer is in memory at a time. An output that several cells have in common is scored once.
        """
        for scorer in dict.fromkeys(scorer for task, _ in cells for scorer in task.scorers):
            scorer_cells = [(task, run) for task, run in cells if scorer in task.scorers]
            runs = [run for _, run in scorer_cells]
            grid_directories = sorted({run.directory.parent.resolve() for run in runs})
            with ExitStack() as locks:
                for directory in grid_directories:  # in sorted order, to prevent a deadlock
                    locks.enter_context(hold_lock(directory / "scores"))
                scores_by_input = {}
                if scorer in self.fetched_scorers:
                    scores_by_input = self._collect_scores(scorer, runs, grid_directories[0], force=force)
                for task, run in scorer_cells:
                    self._store_scores(scorer, task, run, scores_by_input)
                if scores_by_input:
                    self._get_journal_path(scorer, grid_directories[0]).unlink()

    def raise_failures(self) -> None:
        """Raise BenchError for the first scorer that failed, if any did."""
        if not self.failure_reasons:
            return
        scorer, reason = next(iter(self.failure_reasons.items()))
        raise BenchError(
            f"{scorer.metrics[0]}: {reason}\nThe outputs are stored, and `cale-bench score` tries again."
        )

    def _get_journal_path(self, scorer: Scorer, directory: Path) -> Path:
        """The journal keeps scores until all cells are updated, so an interruption loses only one batch."""
        digest = compute_digest(scorer.metrics, self.fetched_scorers[scorer].version)
        return directory / f"scores-{digest}.jsonl"

    def _collect_scores(
        self, scorer: Scorer, runs: list[Run], journal_directory: Path, *, force: bool
    ) -> dict[str, Scores]:
        """Return the scores in the journal and the newly computed ones, by `_compute_scorer_input_key`."""
        journal_path = self._get_journal_path(scorer, journal_directory)
        truncate_partial_line(journal_path)
        scores_by_input: dict[str, Scores] = {}
        for batch_scores in read_records(journal_path):
            scores_by_input |= batch_scores
        pending_inputs: dict[str, Sample] = {}
        for run in runs:
            for sample in run.read_samples():
                if not force and not self._is_stale(scorer, sample):
                    continue
                input_key = _compute_scorer_input_key(sample)
                if input_key not in scores_by_input:
                    pending_inputs[input_key] = cast(
                        Sample, {name: sample.get(name) for name in SCORER_INPUT_KEYS}
                    )
        if pending_inputs:
            for batch_scores in self._compute_scores(scorer, pending_inputs):
                append_record(journal_path, batch_scores)
                scores_by_input |= batch_scores
        return scores_by_input

    def _compute_scores(self, scorer: Scorer, inputs: dict[str, Sample]) -> Iterator[dict[str, Scores]]:
        """Yield the scores of `inputs` batch by batch. An error ends the iteration, and is recorded."""
        print(
            f"Scoring {format_count(len(inputs), 'output')} for {', '.join(scorer.metrics)}", file=sys.stderr
        )
        input_keys = sorted(inputs, key=lambda key: inputs[key]["id"])  # a row's outputs share its reference
        try:
            score_samples = self.fetched_scorers[scorer].load_score_function(self.device)
            with create_progress_bar(len(input_keys)) as progress_bar:
                for batch_keys in batched(input_keys, SCORER_BATCH_SIZE, strict=False):
                    batch_scores = score_samples([inputs[key] for key in batch_keys])
                    if not all(math.isfinite(value) for scores in batch_scores for value in scores.values()):
                        raise BenchError("it gave NaN.")
                    yield dict(zip(batch_keys, batch_scores, strict=True))
                    progress_bar.update(len(batch_keys))
        # A library may raise any exception type. The other metrics and models must still run.
        except Exception as error:
            self.failure_reasons[scorer] = f"scorer failed: {summarize_error(error)}"

    def _store_scores(self, scorer: Scorer, task: Task, run: Run, scores_by_input: dict[str, Scores]) -> None:
        """Add the scores to the samples of `run`, and record why any metric of `scorer` is missing."""

        def add_scores(sample: Sample) -> None:
            if scores := scores_by_input.get(_compute_scorer_input_key(sample)):
                sample["scores"] |= scores
                version = self.fetched_scorers[scorer].version
                sample.setdefault("scored_by", {}).update(dict.fromkeys(scores, version))
            elif scorer in self.fetched_scorers and self._is_stale(scorer, sample):
                # A new version of the scorer failed partway. Scores from two versions must not be mixed.
                for metric in scorer.metrics:
                    sample["scores"].pop(metric, None)

        missing_reason = self.failure_reasons.get(scorer) or self.unavailable_reasons.get(scorer)
        with hold_lock(run.directory.parent):
            remove_temp_files(run.directory)
            run.reload_record()
            stored_reasons = run.record.unscored or {}
            reasons = {
                metric: reason for metric, reason in stored_reasons.items() if metric not in scorer.metrics
            }
            if missing_reason:
                reasons |= dict.fromkeys(scorer.metrics, missing_reason)
            if (
                scores_by_input
                or scorer in self.failure_reasons
                or reasons != stored_reasons
                or run.has_stale_metrics()
            ):
                samples = run.get_updated_samples(add_scores)
                run.record.unscored = reasons
                finalize_run(task, run, samples)

    def _is_stale(self, scorer: Scorer, sample: Sample) -> bool:
        stored_version = sample.get("scored_by", {}).get(scorer.metrics[0])
        return bool(stored_version != self.fetched_scorers[scorer].version)


def _compute_scorer_input_key(sample: Sample) -> str:
    return compute_digest(sample["prediction"], sample["answers"], sample.get("reference"))
