"""Creates the composers of a command line: one for each experiment, with any snapshot unpacked."""

import glob
import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, chdir, nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path

from cale_bench.config import plugins
from cale_bench.config.compose import ConfigLoader
from cale_bench.config.composer import Composer, Instances, is_user_group
from cale_bench.config.keys import DELETED, Overrides, is_execution_key, is_literal_key
from cale_bench.config.overrides import parse_names, quote_item
from cale_bench.config.registry import ROOT_CONFIG, SearchPath
from cale_bench.config.snapshot import Snapshot, read_snapshot
from cale_bench.core.limits import check_cell_count
from cale_bench.utils.errors import BenchError
from cale_bench.utils.progress import log_status

_PATH_GROUPS = ("model", "dataset", "table")  # commas separate their paths


def create_composers(overrides: Overrides, search_path: SearchPath) -> list[Composer]:
    """Return one composer for each value of a sweep over `experiment` or another user-defined group."""
    loader = ConfigLoader(search_path, {})
    composers: list[Composer] = []
    for selected_overrides in _expand_groups(loader, overrides):
        if snapshot := _find_snapshot(loader, selected_overrides):
            composers += _create_rerun_composers(snapshot, selected_overrides, search_path)
        else:
            composers += _iterate_composers(selected_overrides, search_path)
    return composers


def create_composer(
    overrides: Overrides, search_path: SearchPath, command: str, instances: Instances | None = None
) -> Composer:
    """Return the only composer of `command`. If the API passes `instances`, a snapshot is not unpacked."""
    if instances is None:
        composer, *other_composers = create_composers(overrides, search_path)
    else:
        composer, *other_composers = _iterate_composers(overrides, search_path, instances)
    if other_composers:
        raise BenchError(f"{command} takes one experiment, and no sweep over a user-defined group.")
    return composer


def _expand_groups(loader: ConfigLoader, overrides: Overrides) -> Iterator[Overrides]:
    """Yield `overrides` with one name for each of the user's groups."""
    axes = {}
    for key, text in overrides.items():
        if is_user_group(loader, key) and not text.startswith(DELETED):
            options = loader.source.list_names(key.partition("@")[0])
            axes[key] = [text] if text in options else parse_names(key, text, options)
    check_cell_count(math.prod(map(len, axes.values())))
    for names in product(*axes.values()):
        yield overrides | dict(zip(axes, names, strict=True))


def _iterate_composers(
    overrides: Overrides,
    search_path: SearchPath,
    instances: Instances | None = None,
    snapshot: Snapshot | None = None,
) -> Iterator[Composer]:
    loader = ConfigLoader(search_path, snapshot.files if snapshot else {})
    for selected_overrides in _expand_groups(loader, overrides):
        composer = Composer(selected_overrides, search_path, instances, snapshot)
        if composer.pending_group_overrides:  # a file selects or sweeps a group outside its defaults list
            extended_overrides = selected_overrides | composer.pending_group_overrides
            for extended_composer in _iterate_composers(extended_overrides, search_path, instances, snapshot):
                extended_composer.file_group_keys |= composer.pending_group_overrides.keys()
                yield extended_composer
        else:
            yield composer


def _find_snapshot(loader: ConfigLoader, overrides: Overrides) -> Snapshot | None:
    """Return the snapshot that is selected as the primary config or as the experiment, if any."""
    name = overrides.get("experiment", DELETED)
    if name.startswith(DELETED):
        return read_snapshot(loader.source.get_file(loader.primary_config), loader.primary_config)
    file = loader.source.get_file(f"experiment/{loader.find_config_name('experiment', name)}")
    snapshot = read_snapshot(file, name)
    if snapshot and loader.primary_config != ROOT_CONFIG:
        raise BenchError(f"{name} holds its own primary config. Leave out --config-name and --config-path.")
    return snapshot


def _create_rerun_composers(
    snapshot: Snapshot, overrides: Overrides, search_path: SearchPath
) -> list[Composer]:
    """Return the composers that rerun `snapshot`, with `overrides` applied to its settings."""
    for directory in snapshot.import_paths:
        plugins.add_search_path(Path(directory))
    overrides = {key: text for key, text in overrides.items() if key != "experiment"}
    # An environment variable that a command-line override references has its current value.
    explicit_names = set(re.findall(r"oc\.env:\s*(\w+)", " ".join(overrides.values())))
    variables = {
        name: value for name, value in snapshot.inputs.variables.items() if name not in explicit_names
    }
    snapshot = replace(snapshot, inputs=replace(snapshot.inputs, variables=variables))
    input_directory = snapshot.working_directory
    if input_directory and Path(input_directory).is_dir() and not Path.cwd().samefile(input_directory):
        snapshot = replace(snapshot, output_directory=str(Path.cwd()))
        overrides = {key: _make_paths_absolute(key, text) for key, text in overrides.items()}
    removed_keys = {key for key, text in overrides.items() if text == DELETED and key in snapshot.overrides}
    overrides = {
        key: text for key, text in (snapshot.overrides | overrides).items() if key not in removed_keys
    }
    config_dir = search_path.config_dir.resolve() if search_path.config_dir else None
    with _change_directory(snapshot):
        rerun_search_path = SearchPath(config_dir=config_dir, config_name=snapshot.config_name)
        return list(_iterate_composers(overrides, rerun_search_path, snapshot=snapshot))


def _make_paths_absolute(key: str, text: str) -> str:
    """Make the local paths in `key=text` absolute, because a rerun changes the working directory."""
    if is_literal_key(key) or is_execution_key(key):
        return text
    is_sweep = text.startswith("choice(") or (key in _PATH_GROUPS and not text.startswith("glob("))
    items = parse_names(key, text, ()) if is_sweep else [text]
    paths = [str(Path(item).absolute()) if _is_local_path(key, item) else item for item in items]
    if paths == items:
        return text
    return f"choice({','.join(map(quote_item, paths))})" if len(paths) > 1 else paths[0]


def _is_local_path(key: str, text: str) -> bool:
    is_path_key = key in (*_PATH_GROUPS, "data_dir") or key.endswith((".path", ".amateur"))
    if text.startswith(("./", "../")):
        return True
    if text.startswith("${") or not (is_path_key or "/" in text or Path(text).suffix):
        return False
    pattern = re.sub(r"\$\{[^}]*\}", "*", glob.escape(text))
    return not Path(text).is_absolute() and bool(glob.glob(pattern))  # noqa: PTH207 - Path.glob rejects "."


def _change_directory(snapshot: Snapshot | None) -> AbstractContextManager[None]:
    if snapshot and snapshot.output_directory and snapshot.working_directory:
        return chdir(snapshot.working_directory)
    return nullcontext()


def enter_input_directory(composer: Composer) -> AbstractContextManager[None]:
    """In a rerun, change to the directory at which the first run's relative input paths started."""
    if composer.snapshot and composer.snapshot.output_directory:
        log_status(f"The experiment's relative input paths start at {composer.snapshot.working_directory}.")
    return _change_directory(composer.snapshot)
