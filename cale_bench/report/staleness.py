"""Detects stored tables and figures whose model or runs have changed since they were built."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from cale_bench.store.run import Run, get_timestamp
from cale_bench.store.validation import warn_skipped_file, wrap_validation_errors
from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import read_json, write_atomically
from cale_bench.utils.redaction import redact_record

DIGEST_LENGTH = 8  # of a revision or digest in a heading or note


def format_timestamp(timestamp: str) -> str:
    return timestamp.replace("T", " ").replace("+00:00", " UTC")


@dataclass(frozen=True)
class ModelRevision:
    """The source and the revision of a model's weights at the time of a run."""

    name: str
    path: str  # model.path: a hub id or a directory
    requested_revision: str | None  # model.revision, if the command set it
    revision: str  # the hub's commit, or the digest of the directory
    working_directory: str | None  # the base directory of a relative `path`

    @classmethod
    def from_run(cls, run: Run) -> ModelRevision:
        record = run.record
        return cls(
            name=record.model,
            path=record.config.model.path,
            requested_revision=record.changed.get("model.revision"),
            revision=record.config.model.revision,
            working_directory=record.winner.run_from if record.winner else None,
        )

    def has_same_source(self, other: ModelRevision) -> bool:
        return (self.path, self.requested_revision) == (other.path, other.requested_revision)

    def read_current_revision(self) -> str | None:
        """Return the revision of the files in the model's directory, or None if it does not exist."""
        if self.working_directory is None:
            return None
        try:
            directory = Path(self.working_directory, Path(self.path).expanduser())
            if not directory.is_dir():
                return None
            from cale_bench.models.files import ModelFiles  # slow to import

            return ModelFiles.from_path(str(directory), self.requested_revision or "main").version
        except BenchError, OSError, RuntimeError:  # expanduser raises RuntimeError for an unknown user
            return None


@dataclass(frozen=True)
class FigureManifest:
    """The contents of OUT/figures/NAME.json."""

    created: str
    models: list[ModelRevision]

    @classmethod
    def from_models(cls, models: Iterable[ModelRevision]) -> FigureManifest:
        return cls(get_timestamp(), list(dict.fromkeys(models)))

    @classmethod
    def from_file(cls, path: Path) -> FigureManifest | None:
        """Return None if `path` does not exist, as for a figure of release 0.1.0.

        If it cannot be read, print a warning and return None.
        """
        if not path.exists():
            return None
        try:
            with wrap_validation_errors(path):
                return msgspec.convert(read_json(path), cls)
        except (BenchError, OSError) as error:
            warn_skipped_file(path, "figure manifest", error)
            return None

    def save_to_file(self, path: Path) -> None:
        write_atomically(path, json.dumps(redact_record(asdict(self))))


def describe_changed_models(
    models: Iterable[ModelRevision], created: str, stored_runs: Sequence[Run]
) -> list[str]:
    """Return a warning for each of `models` whose weights have changed since the time `created`.

    The current revision is that of the model's directory or, if there is none, of its latest run
    in `stored_runs`.
    """
    warnings = []
    for model in dict.fromkeys(models):
        if current_revision := model.read_current_revision():
            source = "its directory now holds"
        else:
            current_revision = _find_later_revision(model, created, stored_runs)
            source = "a later run used"
        if current_revision and current_revision != model.revision:
            warnings.append(
                f"Outdated: this shows revision {model.revision[:DIGEST_LENGTH]} of {model.name}, "
                f"and {source} revision {current_revision[:DIGEST_LENGTH]}. Build it again to update it."
            )
    return warnings


def _find_later_revision(model: ModelRevision, created: str, stored_runs: Sequence[Run]) -> str | None:
    later_runs = [
        run
        for run in stored_runs
        if run.record.created >= created and model.has_same_source(ModelRevision.from_run(run))
    ]
    if not later_runs:
        return None
    return ModelRevision.from_run(max(later_runs, key=lambda run: run.record.created)).revision


def describe_outdated_runs(table_runs: Sequence[Run], created: str, stored_runs: Sequence[Run]) -> list[str]:
    """Return warnings for a table of `table_runs` that was built at the time `created`."""
    if warnings := describe_changed_models(map(ModelRevision.from_run, table_runs), created, stored_runs):
        return warnings
    run_ids = {run.record.id for run in table_runs}
    later_settings_keys = {
        _get_settings_key(run)
        for run in stored_runs
        if run.record.complete and run.record.created >= created and run.record.id not in run_ids
    }
    outdated_ids = {run.record.id for run in table_runs if _get_settings_key(run) in later_settings_keys}
    if not outdated_ids:
        return []
    return [
        f"Outdated: {len(outdated_ids)} of this table's {len(run_ids)} cells were run again later with the "
        "same settings, after a change to the data, the code or a default. Build it again to update it."
    ]


def _get_settings_key(run: Run) -> str:
    """Return a string that is equal for runs that the same settings produce on the same weights."""
    record = run.record
    config = record.config
    settings = [
        [record.model, record.dataset, record.method, record.decoder, record.changed],
        [config.limit, config.validation, config.seed, config.split, config.data_dir],
        [config.model.revision, config.model.dtype, config.dataset.settings.get("path")],
    ]
    return json.dumps(settings, sort_keys=True)
