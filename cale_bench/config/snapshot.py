"""The experiment file that reruns a command: its overrides, its YAML files and its models' commits."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from cale_bench.config.environment import RecordedInputs
from cale_bench.config.keys import Overrides, add_override
from cale_bench.config.overrides import format_sweep
from cale_bench.config.yaml_source import ConfigFile
from cale_bench.models.settings import ModelSettings
from cale_bench.utils.errors import BenchError

SNAPSHOT_KEY = "snapshot"
SNAPSHOT_FORMAT = 1


@dataclass(frozen=True)
class ModelPin:
    """The exact version and dtype of a model that a command used."""

    path: str
    revision: str  # as requested
    commit: str | None  # None for a directory
    version: str  # the commit, or a digest of the directory
    dtype: str  # what `auto` resolved to


@dataclass(frozen=True)
class Snapshot:
    """The content of an experiment file in OUT/experiments. See docs/configuration.md."""

    format: int
    release: str
    models: list[ModelPin]
    defaults: Overrides  # top-level values that the user did not set. They become overrides if edited
    config_name: str
    files: dict[str, ConfigFile]  # by config path
    inputs: RecordedInputs
    working_directory: str | None = None  # where relative input paths start
    import_paths: list[str] = field(default_factory=list)  # for the modules that `_target_` names
    overrides: Overrides = field(default_factory=dict)  # stored at the top level of the file
    output_directory: str | None = None  # not stored: the working directory of the command that reruns it

    def pin_model(self, model: ModelSettings) -> ModelSettings:
        """Return `model` with the commit and dtype of the first matching pin, if there is one."""
        pins = [pin for pin in self.models if (pin.path, pin.revision) == (model.path, model.revision)]
        if not pins:
            return model
        dtype: Any = pins[0].dtype if model.dtype == "auto" else model.dtype
        return replace(model, revision=pins[0].commit or model.revision, dtype=dtype)

    def locate_output(self, directory: str) -> str:
        """Resolve `directory` against `output_directory`, because a rerun changes the working directory."""
        if self.output_directory is None or "://" in directory:
            return directory
        return str(Path(self.output_directory, os.path.expanduser(directory)))  # noqa: PTH111 - it cannot raise


def read_snapshot(file: ConfigFile, origin: str) -> Snapshot | None:
    """Parse `file` as a snapshot, or return None if it is an ordinary config. `origin` is its name."""
    section = file.content.get(SNAPSHOT_KEY)
    if not isinstance(section, dict) or "release" not in section:
        return None
    if section.get("format") != SNAPSHOT_FORMAT:
        raise BenchError(
            f"{origin} has format {section.get('format')}, and this release reads {SNAPSHOT_FORMAT}. "
            "Upgrade cale-bench."
        )
    try:
        snapshot = msgspec.convert(section, Snapshot)
    except msgspec.ValidationError as error:
        raise BenchError(f"the `snapshot` section of {origin} is not valid: {error}.") from error
    overrides: Overrides = {}
    for key, value in file.content.items():
        if key == SNAPSHOT_KEY:
            continue
        if isinstance(value, dict):
            raise BenchError(
                f"write the entries of `{key}` in {origin} with dotted keys, as `{key}.KEY: VALUE`."
            )
        add_override(overrides, key, "" if key.startswith("~") else format_sweep(value), origin)
    explicit_overrides = {key: text for key, text in overrides.items() if snapshot.defaults.get(key) != text}
    return replace(snapshot, overrides=explicit_overrides)
