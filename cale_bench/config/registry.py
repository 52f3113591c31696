"""The config groups, and the directories that hold their YAML files. Imports no Hydra."""

import filecmp
from dataclasses import dataclass
from pathlib import Path

from cale_bench.utils.errors import BenchError

COMPONENT_GROUPS = ("model", "dataset", "method", "decoder")
CELL_GROUPS = (*COMPONENT_GROUPS, "cluster")
OUTPUT_GROUPS = ("table", "figure")  # their files hold settings as they are written on the command line
GROUPS = (*CELL_GROUPS, *OUTPUT_GROUPS)
PATH_PRESETS = {"model": "any", "dataset": "file"}  # the file that configures a path or a hub id
ROOT_CONFIG = "config"
_PACKAGE = Path(__file__).parent.parent
# A wheel has conf/ inside the package, and a checkout has it beside the package.
BUILT_IN_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@dataclass(frozen=True)
class SearchPath:
    """The values of --config-dir, --config-path and --config-name."""

    config_dir: Path | None = None
    config_path: Path | None = None
    config_name: str = ROOT_CONFIG

    def __post_init__(self) -> None:
        for option, directory in ("--config-dir", self.config_dir), ("--config-path", self.config_path):
            if directory and not directory.is_dir():
                raise BenchError(f"{option} {directory} is not a directory. Check the path.")

    @property
    def user_directories(self) -> list[Path]:
        return [directory.resolve() for directory in (self.config_path, self.config_dir) if directory]

    def list_config_files(self, group: str) -> dict[str, Path]:
        """Return the files of `group` by name. A name that starts with _ is only for defaults lists."""
        return {
            path.relative_to(directory / group).with_suffix("").as_posix(): path
            for directory in (*self.user_directories, BUILT_IN_DIRECTORY)
            for path in (directory / group).rglob("[!_.]*.yaml")
        }

    def check_name_conflicts(self) -> None:
        """Raise a BenchError if a user's file has the name of a built-in file but different content."""
        for directory in self.user_directories:
            for built_in_path in sorted(BUILT_IN_DIRECTORY.rglob("*.yaml")):
                path = directory / built_in_path.relative_to(BUILT_IN_DIRECTORY)
                if not path.is_file() or filecmp.cmp(path, built_in_path, shallow=False):
                    continue
                if path.parent != directory:
                    raise BenchError(
                        f"{path} has the name of the built-in {path.parent.name}={path.stem}. Rename it, "
                        f"and inherit the built-in settings with `defaults: [{path.stem}, _self_]`."
                    )
                if not (self.config_path and directory == self.config_path.resolve()):
                    raise BenchError(
                        f"{path} has the name of the built-in root config. "
                        f"To use it, pass --config-path {directory}. Otherwise, rename it."
                    )


def format_config_list(search_path: SearchPath) -> str:
    """Return each name with the first comment of its file."""
    search_path.check_name_conflicts()
    lines = []
    for group in *COMPONENT_GROUPS, *OUTPUT_GROUPS, "cluster", "experiment":
        paths = search_path.list_config_files(group)
        if not paths:
            continue
        lines.append(f"{group}=" if group in GROUPS else f"+{group}=")
        lines += [f"  {name:23} {_read_summary(path)}" for name, path in sorted(paths.items())]
        lines.append("")
    return "\n".join(lines)


def _read_summary(path: Path) -> str:
    """Return the comment on the first line of `path` that is not a `# @package` header, if any."""
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        if "@package" not in line:
            return line.removeprefix("#").strip() if line.startswith("#") else ""
    return ""
