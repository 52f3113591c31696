"""The source from which Hydra loads every YAML file. No other code parses YAML.

It differs from Hydra's file source in that a scalar keeps its spelling, a byte order mark is accepted, and
a file can be named by its path or be supplied by a snapshot.
"""

import builtins
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader

from cale_bench.config.interpolation import Node, has_interpolation
from cale_bench.config.overrides import format_value
from cale_bench.config.registry import BUILT_IN_DIRECTORY, GROUPS, SearchPath
from cale_bench.config.unsupported import check_hydra_setting, is_hydra_key
from cale_bench.utils.errors import BenchError, summarize_error

_PACKAGE_HEADER = re.compile(r"(?:\s*(?:#.*|---)\n)*?\s*#\s*@package\s+(\S+)")


@dataclass(frozen=True)
class ConfigFile:
    """A parsed YAML file."""

    content: Node  # with its defaults list
    package: str | None = None  # from `# @package`
    is_built_in: bool = False


class _LosslessLoader(get_yaml_loader()):  # type: ignore[misc]
    """Keeps 007, 1.10 and No as text, since only the setting's type determines their meaning."""

    def construct_typed_scalar(self, node: yaml.ScalarNode) -> Any:
        try:
            value = yaml.SafeLoader.yaml_constructors[node.tag](self, node)
        except ValueError, KeyError:
            return node.value
        return value if format_value(value) == node.value or node.value in ("", "~") else node.value


for _tag in "int", "float", "bool", "null":
    _LosslessLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _LosslessLoader.construct_typed_scalar)


def read_config_file(path: Path) -> ConfigFile:
    data = path.read_bytes()
    try:
        loader = _LosslessLoader(data)
        content = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        location = f", on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BenchError(f"{path} is not valid YAML: {error.problem}{location}.") from error
    except yaml.reader.ReaderError as error:
        raise BenchError(f"{path} is not valid YAML: {summarize_error(error)}. Save it as UTF-8.") from error
    if not isinstance(content, dict | None):
        raise BenchError(f"{path} must be a mapping, with a `key: value` on each line.")
    header = _PACKAGE_HEADER.match(data.decode(loader.encoding).lstrip("\ufeff"))
    content = {str(key): value for key, value in (content or {}).items()}
    return ConfigFile(
        content, package=header[1] if header else None, is_built_in=path.is_relative_to(BUILT_IN_DIRECTORY)
    )


class YamlSource(ConfigSource):
    def __init__(self, search_path: SearchPath, embedded_files: dict[str, ConfigFile]) -> None:
        super().__init__("cale-bench", "cale-bench://")
        self._search_path = search_path
        self._directories = [BUILT_IN_DIRECTORY, *search_path.user_directories]
        self._embedded_files = embedded_files
        self.aliases: dict[str, Path] = {}  # files outside the search path, by config path
        self.files: dict[str, ConfigFile] = {}  # the loaded files, by config path
        self.has_interpolated_defaults = False

    def find_file(self, config_path: str) -> Path | None:
        if config_path in self.aliases:
            return self.aliases[config_path]
        if {"", ".", ".."} & set(config_path.split("/")):  # a model's or dataset's path, not a config name
            return None
        paths = (directory / f"{config_path.removesuffix('.yaml')}.yaml" for directory in self._directories)
        return next((path for path in paths if path.is_file()), None)

    def get_file(self, config_path: str) -> ConfigFile:
        if config_path not in self.files:
            self.files[config_path] = self._load_file(config_path)
        return self.files[config_path]

    def _load_file(self, config_path: str) -> ConfigFile:
        path = self.find_file(config_path)
        embedded_file = self._embedded_files.get(config_path)
        if embedded_file is None:
            assert path, "Hydra checks that a config exists before it loads it"
            return read_config_file(path)
        if path and path.is_relative_to(BUILT_IN_DIRECTORY) and embedded_file.is_built_in:
            # The installed release supplies `_target_`, and the settings that were added since.
            return replace(embedded_file, content=read_config_file(path).content | embedded_file.content)
        return embedded_file

    def list_names(self, group: str) -> set[str]:
        prefix = f"{group}/"
        embedded_names = {
            path.removeprefix(prefix) for path in self._embedded_files if path.startswith(prefix)
        }
        names = embedded_names | self._search_path.list_config_files(group).keys()
        return {name for name in names if not name.startswith("_")}

    def load_config(self, config_path: str) -> ConfigResult:
        """Return only the defaults list. The values are merged later, because prompts need escaping."""
        file = self.get_file(config_path)
        defaults = file.content.get("defaults", [])
        if isinstance(defaults, builtins.list):
            _check_no_hydra_groups(defaults, f"{config_path}.yaml")
        self.has_interpolated_defaults |= has_interpolation(defaults)
        config = OmegaConf.create({"defaults": defaults})
        return ConfigResult(self.provider, self.full_path(), config, {"package": file.package})

    def is_config(self, config_path: str) -> bool:
        is_in_memory = config_path in self.files or config_path in self._embedded_files
        return is_in_memory or self.find_file(config_path) is not None

    def is_group(self, config_path: str) -> bool:
        return (
            config_path in (*GROUPS, "experiment")
            or any(path.startswith(f"{config_path}/") for path in self._embedded_files)
            or any(next((directory / config_path).glob("*.yaml"), None) for directory in self._directories)
        )

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        return sorted(self.list_names(config_path))

    def available(self) -> bool:
        return True

    @staticmethod
    def scheme() -> str:
        return "cale-bench"


def _check_no_hydra_groups(defaults: Iterable[Any], origin: str) -> None:
    for entry in defaults:
        for key in entry if isinstance(entry, dict) else [entry]:
            group = str(key).rpartition(" ")[2].lstrip("/")
            if is_hydra_key(group):
                check_hydra_setting(group, "", origin)
