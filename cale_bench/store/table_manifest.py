"""The manifest of a built table, OUT/tables/NAME.json, which maps each table position to a stored run.

With it, a report does not have to select among several stored runs that match a position.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from cale_bench.store.run import FORMAT_VERSION, Run, sanitize_path_component
from cale_bench.store.validation import read_versioned_json, warn_skipped_file, wrap_validation_errors
from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import write_atomically


def get_run_key(run: Run) -> str:
    """Return "MODEL/ID". Two names for the same weights share run ids, but not published values."""
    return f"{sanitize_path_component(run.record.model)}/{run.record.id}"


@dataclass(frozen=True)
class TablePosition:
    """One entry of a table. Sections, rows and columns are ordered by the first position with their label."""

    model: str
    section: str
    row: str
    group: str
    column: str
    metric: str
    run: str  # the result of `get_run_key`
    undefined: str = ""  # why the cell cannot run, if it cannot


@dataclass(frozen=True)
class TableManifest:
    """The contents of a manifest. The field names are the JSON keys."""

    table: str
    build: str  # the stem of the output files
    title: str
    models_across: bool  # whether each model has separate columns instead of separate sections
    against: str
    settings: dict[str, str]  # the command's overrides that affect the table's values
    places: list[TablePosition]  # the field names are the keys of the stored file
    runs: list[str]  # run keys, including that of a baseline run that has no row
    created: str = ""  # the UTC time of the build, which release 0.1.0 did not store

    @classmethod
    def from_file(cls, path: Path) -> TableManifest:
        """Raise a BenchError that names the cause if `path` is not a valid manifest of FORMAT_VERSION."""
        content = read_versioned_json(path, "table manifest", FORMAT_VERSION)
        with wrap_validation_errors(path):
            return msgspec.convert(content, cls)

    def save_to_store(self, output_directory: Path) -> None:
        content = {"format": FORMAT_VERSION} | asdict(self)
        write_atomically(output_directory / "tables" / f"{self.build}.json", json.dumps(content))


def find_table_manifests(root: Path) -> list[TableManifest]:
    """Read the table manifests under `root`. One that cannot be read is skipped with a warning."""
    manifests = []
    for path in sorted(root.glob("**/tables/*.json")):
        try:
            manifests.append(TableManifest.from_file(path))
        except (BenchError, OSError) as error:
            warn_skipped_file(path, "table manifest", error)
    return manifests
