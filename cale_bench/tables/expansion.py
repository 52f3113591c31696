"""Expands table specs and a command's overrides into grids, with one cell for each position and model."""

from dataclasses import dataclass, replace

from cale_bench.config.cells import CellResolver, ResolvedCell
from cale_bench.config.composer import Composer
from cale_bench.config.conversion import convert_value
from cale_bench.config.grids import GridBuilder, PartialGrid, check_common_settings, resolve_default
from cale_bench.config.instantiate import ComponentNode
from cale_bench.config.interpolation import has_interpolation
from cale_bench.config.keys import DELETED, Overrides, get_group, get_setting_key
from cale_bench.config.overrides import flatten_node, format_value, parse_names
from cale_bench.config.registry import COMPONENT_GROUPS
from cale_bench.config.validation import list_setting_keys, validate_keys
from cale_bench.runner.spec import Cell, ComponentConfig, Grid
from cale_bench.store.table_manifest import TablePosition
from cale_bench.tables.spec import POSITION_GROUPS, TableSpec, get_column_key, load_table_spec
from cale_bench.tasks.base import Task
from cale_bench.utils.errors import BenchError, make_unknown_name_error

SIZE_KEYS = ("limit", "validation")  # KEY.DATASET sets the size for one dataset, by name or path


@dataclass(frozen=True)
class PositionedCell:
    """The cell whose result is shown at `position`."""

    position: TablePosition
    grid_index: int
    cell: Cell


@dataclass(frozen=True)
class TableGrids:
    """The grids that one table needs."""

    spec: TableSpec
    grids: list[Grid]
    positioned_cells: list[PositionedCell]
    default_datasets: list[ComponentConfig[Task]]  # each grid's dataset, without overrides
    resolved_cells: list[ResolvedCell]  # includes the baseline cells


def build_table_grids(composer: Composer) -> list[TableGrids]:
    """Return the grids of each table that `table=` names.

    An override filters the positions whose row or column sets its key. It applies to every other
    position that has the setting.
    """
    specs = [
        load_table_spec(composer, str(name)) for name in composer.list_names("table", composer.overrides)
    ]
    overrides = {
        key: text for key, text in composer.overrides.items() if key not in ("table", *POSITION_GROUPS)
    }
    _validate_dataset_sizes(specs, overrides)
    specs = _filter_specs(composer, specs, overrides)

    components_by_table = [_list_component_nodes(composer, spec, overrides) for spec in specs]
    all_components = []
    for spec, components in zip(specs, components_by_table, strict=True):
        _validate_table_keys(composer, spec.defaults, components)
        all_components += components
    _validate_table_keys(composer, overrides, all_components)

    tables = [_TableGridBuilder(composer, spec, overrides).build_grids() for spec in specs]
    check_common_settings([grid for table in tables for grid in table.grids])
    return tables


def _is_dataset_size(key: str) -> bool:
    return "." in key and get_group(key) in SIZE_KEYS


def _remove_dataset_sizes(settings: Overrides) -> Overrides:
    return {key: text for key, text in settings.items() if not _is_dataset_size(key)}


def _list_position_values(specs: list[TableSpec], key: str) -> set[str]:
    """Return the values that the tables' positions assign to `key`."""
    return {
        settings[key] for spec in specs for settings in spec.settings_by_position.values() if key in settings
    }


def _validate_dataset_sizes(specs: list[TableSpec], overrides: Overrides) -> None:
    """Raise BenchError if a `limit.DATASET` or `validation.DATASET` has an unknown dataset or is below 1."""
    dataset_names = _list_position_values(specs, "dataset")
    for settings in overrides, *(spec.defaults for spec in specs):
        for key in filter(_is_dataset_size, settings):
            dataset_name = key.partition(".")[2]
            if dataset_name not in dataset_names:
                raise make_unknown_name_error("dataset of this table:", dataset_name, dataset_names)
            if settings[key] != DELETED and not has_interpolation(settings[key]):
                size = convert_value(key, settings[key], int | None)
                if size is not None and size < 1:
                    raise BenchError(f"{key}={settings[key]}, but it must be above 0.")


def _filter_specs(composer: Composer, specs: list[TableSpec], overrides: Overrides) -> list[TableSpec]:
    """Keep the positions that the command's overrides select, and drop the tables that have none left."""
    selected_values = {}
    for key, text in composer.overrides.items():
        position_values = _list_position_values(specs, key)
        if position_values and text != DELETED:
            substituted_text = composer.interpolator.substitute_constants(key, text)
            selected_values[key] = parse_names(key, substituted_text, position_values)
            if unknown_values := set(selected_values[key]) - position_values:
                raise make_unknown_name_error(f"{key} of this table:", min(unknown_values), position_values)
    filtered_specs = [
        spec.filter_positions(selected_values, composer.get_baseline_names(spec.defaults | overrides))
        for spec in specs
    ]
    nonempty_specs = [spec for spec in filtered_specs if spec.settings_by_position]
    if not nonempty_specs:
        filters = " ".join(f"{key}={composer.overrides[key]}" for key in selected_values)
        raise BenchError(f"no cell has all of {filters}. Leave one out.")
    return nonempty_specs


def _list_component_nodes(composer: Composer, spec: TableSpec, overrides: Overrides) -> list[ComponentNode]:
    """Return the components of the table's cells, and validate the keys that each position sets."""
    settings = spec.defaults | overrides
    if composer.list_names("model", settings) == [None]:
        raise BenchError(f"{spec.name} names no model. Pass model=NAME.")
    names = [(group, name) for group in ("model", "cluster") for name in composer.list_names(group, settings)]
    names += composer.get_baseline_names(settings).items()
    components = [composer.get_component(group, name) for group, name in names if name]
    for position_settings in spec.settings_by_position.values():
        position_components = [
            composer.get_component(group, str(composer.list_names(group, position_settings)[0]))
            for group in POSITION_GROUPS
        ]
        validate_keys(composer, position_settings, position_components)
        components += position_components
    return components


def _validate_table_keys(composer: Composer, settings: Overrides, components: list[ComponentNode]) -> None:
    known_keys = list_setting_keys(components)
    for key in settings:
        if get_group(key) in COMPONENT_GROUPS and "." in key and get_setting_key(key) not in known_keys:
            raise make_unknown_name_error("setting of this table:", key, known_keys)
    validate_keys(composer, _remove_dataset_sizes(settings), components)


@dataclass(frozen=True)
class _GridEntry:
    """A position and its cell, in a grid that is still being built."""

    position: TablePosition
    partial_grid: PartialGrid
    cell: Cell

    @property
    def dataset(self) -> ComponentConfig[Task]:
        return self.partial_grid.first_cell.components["dataset"]


class _TableGridBuilder:
    """Collects the cells of one table into grids."""

    def __init__(self, composer: Composer, spec: TableSpec, overrides: Overrides) -> None:
        self._composer = composer
        self._spec = spec
        self._overrides = overrides
        self._resolver = CellResolver(composer)
        self._grid_builder = GridBuilder()
        self._resolved_cells: list[ResolvedCell] = []
        self._baseline = composer.get_baseline_names(spec.defaults | overrides)
        self._model_count = len(composer.list_names("model", spec.defaults | overrides))

    def build_grids(self) -> TableGrids:
        cells_by_position = {
            position: self._resolve_cells(settings)
            for position, settings in self._spec.settings_by_position.items()
        }
        entries = []
        for model_index in range(self._model_count):
            entries += self._add_model_cells(cells_by_position, model_index)

        partial_grids = list(self._grid_builder.partial_grids.values())
        positioned_cells = [
            PositionedCell(
                position=_rename_metric(entry.position, entry.dataset),
                grid_index=partial_grids.index(entry.partial_grid),
                cell=entry.cell,
            )
            for entry in entries
        ]
        first_cells = [partial_grid.first_cell for partial_grid in partial_grids]
        default_datasets = [
            resolve_default(self._resolver, cell, "dataset", str(cell.names["dataset"]))
            for cell in first_cells
        ]
        return TableGrids(
            spec=self._spec,
            grids=[partial_grid.create_grid() for partial_grid in partial_grids],
            positioned_cells=positioned_cells,
            default_datasets=default_datasets,
            resolved_cells=self._resolved_cells,
        )

    def _resolve_cells(self, position_settings: Overrides) -> list[ResolvedCell]:
        """Return one cell for each model. The command's limit= overrides the file's limit.DATASET."""
        settings: Overrides = {}
        for source in self._spec.defaults, self._overrides:
            settings |= _remove_dataset_sizes(source)
            for key in SIZE_KEYS:
                dataset_size = source.get(f"{key}.{position_settings['dataset']}", DELETED)
                if dataset_size != DELETED:
                    general_size = settings.get(key, format_value(self._composer.loader.root_defaults[key]))
                    settings[key] = dataset_size.replace(f"${{{key}}}", general_size)
        cells = self._resolver.resolve_cells(settings | position_settings, strict=False)
        if len(cells) > self._model_count:
            raise BenchError(
                f"a table has one value for each setting, and {_find_swept_key(cells)} has more. "
                "Build the table once for each value, or use tune:."
            )
        self._resolved_cells += cells
        return cells

    def _add_model_cells(
        self, cells_by_position: dict[TablePosition, list[ResolvedCell]], model_index: int
    ) -> list[_GridEntry]:
        """Add one model's cells to the grids, followed by the baseline cell of each column."""
        entries = []
        entries_by_column: dict[tuple[str, str], list[_GridEntry]] = {}
        for position, cells in cells_by_position.items():
            partial_grid = self._grid_builder.get_partial_grid(self._resolver, cells[model_index])
            entry = _GridEntry(
                position, partial_grid, partial_grid.add_cell(self._resolver, cells[model_index])
            )
            entries.append(entry)
            entries_by_column.setdefault(get_column_key(position), []).append(entry)
        for column_entries in entries_by_column.values():
            self._add_baseline_cell(column_entries, model_index)
        return entries

    def _add_baseline_cell(self, column_entries: list[_GridEntry], model_index: int) -> None:
        """Add the column's `against` cell, unless one of its rows is that cell."""
        # dataset.prompt is set by a row, so the column's baseline has the default prompt.
        column_settings = {
            key: text
            for key, text in self._spec.settings_by_position[column_entries[0].position].items()
            if get_group(key) == "dataset" and key != "dataset.prompt"
        }
        baseline = self._resolve_cells(column_settings | self._baseline)[model_index]
        baseline_name = "+".join(self._baseline.values())
        matching_cell_ids = {
            id(entry.cell)
            for entry in column_entries
            if entry.cell.name == baseline_name and entry.dataset == baseline.components["dataset"]
        }
        if len(matching_cell_ids) > 1:
            raise BenchError(
                f"against={baseline_name} matches {len(matching_cell_ids)} rows of {self._spec.name}. "
                "Narrow it to one."
            )
        if not matching_cell_ids:
            partial_grid = self._grid_builder.get_partial_grid(self._resolver, baseline)
            partial_grid.add_cell(self._resolver, baseline, is_requested=False)


def _find_swept_key(cells: list[ResolvedCell]) -> str:
    """Return the first key whose value differs among the first model's cells, or "one" if none does."""
    configs = [
        dict(flatten_node(cell.config)) for cell in cells if cell.names["model"] == cells[0].names["model"]
    ]
    for key, value in configs[0].items():
        if any(config.get(key) != value for config in configs):
            return key
    return "one"


def _rename_metric(position: TablePosition, dataset: ComponentConfig[Task]) -> TablePosition:
    """If a non-default scorer reports METRIC@SCORER, add that suffix to the metric and the column."""
    for metric in dataset.value.metrics:
        if metric.startswith(f"{position.metric}@"):
            suffix = metric.removeprefix(position.metric)
            return replace(position, metric=metric, column=position.column + suffix)
    return position
