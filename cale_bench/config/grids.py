"""Groups cells into grids, each of which has one model, one dataset and one baseline."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import yaml

from cale_bench.config.cells import CellResolver, ResolvedCell, list_interpolations
from cale_bench.config.composer import Composer
from cale_bench.config.keys import DATA_VARIABLE, Overrides
from cale_bench.config.registry import COMPONENT_GROUPS
from cale_bench.core.fitted_fields import get_setting_values
from cale_bench.core.limits import check_cell_count
from cale_bench.core.settings import ClusterSettings
from cale_bench.decoders.amateur import WithAmateur
from cale_bench.models.settings import ModelSettings
from cale_bench.runner.spec import Cell, ComponentConfig, Grid
from cale_bench.tasks.base import Task
from cale_bench.utils.errors import BenchError

# One process, or one set of jobs, runs all the grids of a command.
_COMMON_RUN_SETTINGS = ("device", "workers", "batch_tokens", "kv_gb")


@dataclass(eq=False)
class PartialGrid:
    """A grid under construction, to which cells can be added."""

    resolver: CellResolver
    first_cell: ResolvedCell  # it has the model, the dataset and the root settings of all the cells
    cells: dict[str, Cell] = field(default_factory=dict)
    amateurs: dict[str, ComponentConfig[ModelSettings]] = field(default_factory=dict)

    def add_cell(self, resolver: CellResolver, resolved: ResolvedCell, *, is_requested: bool = True) -> Cell:
        method = resolved.components["method"]
        decoder = resolved.components["decoder"]
        cell = Cell(method, decoder, is_requested, list_interpolations(resolved))
        self.amateurs |= resolve_amateurs(resolver, resolved)
        return self.cells.setdefault(method.fingerprint + decoder.fingerprint, cell)

    def add_baseline(self) -> None:
        """Move the cell that `against` names to the front, and add it first if it was not requested."""
        names = self.resolver.composer.get_baseline_names(self.first_cell.overrides)
        name = "+".join(names.values())
        if all(cell.name != name for cell in self.cells.values()):
            for components in self.resolver.resolve_names(self.first_cell, names, apply_overrides=True):
                baseline = replace(self.first_cell, components=self.first_cell.components | components)
                cell = self.add_cell(self.resolver, baseline, is_requested=False)
                for key in [key for key in cell.interpolations if key.startswith(("method.", "decoder."))]:
                    del cell.interpolations[key]
        baselines = {key: cell for key, cell in self.cells.items() if cell.name == name}
        if len(baselines) > 1:
            raise BenchError(
                f"against={name} matches {len(baselines)} cells. Give its settings one value each."
            )
        self.cells = baselines | self.cells

    def create_grid(self) -> Grid:
        components = self.first_cell.components
        root = self.first_cell.root
        return Grid(
            model=pin_model(self.resolver.composer, components["model"]),
            dataset=components["dataset"],
            cells=list(self.cells.values()),
            settings=root.run,
            command=root.command,
            fit_dataset=resolve_fit_dataset(self.resolver, self.first_cell),
            is_fit_dataset_explicit=root.fit_dataset is not None,
            amateurs=self.amateurs,
            cluster=_get_cluster(self.first_cell),
            fit_metric=root.fit_metric,
        )


class GridBuilder:
    """Assigns cells to grids by their root settings, model, dataset and cluster."""

    def __init__(self) -> None:
        self.partial_grids: dict[tuple[object, ...], PartialGrid] = {}

    def get_partial_grid(self, resolver: CellResolver, cell: ResolvedCell) -> PartialGrid:
        """Return the grid that `cell` belongs to, which is added if it is new."""
        for group in "model", "dataset":
            if group not in cell.components:
                raise BenchError(
                    f"no {group} was given. Pass {group}=NAME; `cale-bench list` shows the names."
                )
        fingerprints = [
            config.fingerprint
            for group, config in cell.components.items()
            if group not in ("method", "decoder")
        ]
        key = (cell.root, *fingerprints)
        if key not in self.partial_grids:
            self.partial_grids[key] = PartialGrid(resolver, cell)
        return self.partial_grids[key]


def build_grids(composer: Composer, overrides: Overrides | None = None) -> list[Grid]:
    """Return the grids of an ordinary run. `overrides` replaces `composer.overrides`."""
    return merge_grids([(composer, composer.overrides if overrides is None else overrides)])


def merge_grids(commands: Iterable[tuple[Composer, Overrides]]) -> list[Grid]:
    """Return the grids of several commands. Cells share a grid wherever they can."""
    requests = [(CellResolver(composer), overrides) for composer, overrides in commands]
    _validate_requests(requests)
    builder = GridBuilder()
    for resolver, overrides in requests:
        for cell in resolver.resolve_cells(overrides, strict=False):
            builder.get_partial_grid(resolver, cell).add_cell(resolver, cell)
    _add_default_prompt_grids(builder)
    grids_by_model: dict[str, list[Grid]] = {}  # so that a model loads once
    for partial_grid in builder.partial_grids.values():
        partial_grid.add_baseline()
        grid = partial_grid.create_grid()
        grids_by_model.setdefault(grid.model.fingerprint, []).append(grid)
    grids = [grid for model_grids in grids_by_model.values() for grid in model_grids]
    check_common_values({"against": [grid.settings.against for grid in grids]})
    check_common_settings(grids)
    return grids


def _add_default_prompt_grids(builder: GridBuilder) -> None:
    """For each grid with another `dataset.prompt`, add the default prompt's grid to compare it with."""
    for partial_grid in list(builder.partial_grids.values()):
        cell = partial_grid.first_cell
        dataset = cell.components["dataset"]
        if dataset.value.prompt != "default":
            components = cell.components | {"dataset": _reset_prompt(dataset)}
            builder.get_partial_grid(partial_grid.resolver, replace(cell, components=components))


def _validate_requests(requests: list[tuple[CellResolver, Overrides]]) -> None:
    """Check the total cell count and the keys. A command-line key need only be valid in one request."""
    if len(requests) > 1:
        check_cell_count(sum(resolver.count_cells(overrides) for resolver, overrides in requests))
    key_errors = [resolver.find_key_errors(overrides) for resolver, overrides in requests]
    for (resolver, _), errors in zip(requests, key_errors, strict=True):
        for key, error in errors.items():
            is_invalid_everywhere = all(key in request_errors for request_errors in key_errors)
            if key not in resolver.composer.explicit_overrides or is_invalid_everywhere:
                raise error


def _reset_prompt(dataset: ComponentConfig[Task]) -> ComponentConfig[Task]:
    overrides = {key: value for key, value in dataset.overrides.items() if key != "prompt"}
    return replace(dataset, value=replace(dataset.value, prompt="default"), overrides=overrides)


def check_common_settings(grids: Sequence[Grid]) -> None:
    """Raise a BenchError if `grids` differ in a setting that applies to the entire command."""
    clusters = [vars(grid.cluster) for grid in grids if grid.cluster]
    commands = [vars(grid.command) for grid in grids]
    check_common_values(
        {key: [getattr(grid.settings, key) for grid in grids] for key in _COMMON_RUN_SETTINGS}
        | {key: [command[key] for command in commands] for key in commands[0]}
        | {"cluster": [grid.cluster is None for grid in grids]}
        | {f"cluster.{key}": [cluster[key] for cluster in clusters] for key in next(iter(clusters), {})}
    )


def check_common_values(values_by_key: dict[str, list[Any]]) -> None:
    for key, values in values_by_key.items():
        if any(value != values[0] for value in values):
            raise BenchError(
                f"{key} has several values, but it applies to the entire command. Give it one value."
            )


def pin_model(composer: Composer, model: ComponentConfig[ModelSettings]) -> ComponentConfig[ModelSettings]:
    """In a rerun, return `model` with the commit and dtype that the snapshot recorded."""
    return replace(model, value=composer.snapshot.pin_model(model.value)) if composer.snapshot else model


def resolve_default(
    resolver: CellResolver, cell: ResolvedCell, group: str, name: str
) -> ComponentConfig[Any]:
    """Return `name` with no overrides. Its interpolations are resolved in `cell`."""
    (components,) = resolver.resolve_names(cell, {group: name}, apply_overrides=False)
    return components[group]


def resolve_fit_dataset(resolver: CellResolver, cell: ResolvedCell) -> ComponentConfig[Task] | None:
    """Return the other dataset that the fits of `cell` may use, with its default settings."""
    dataset = cell.components["dataset"]
    name = cell.root.fit_dataset or dataset.value.default_fit_dataset
    return None if name in (None, dataset.name) else resolve_default(resolver, cell, "dataset", name)


def resolve_amateurs(resolver: CellResolver, cell: ResolvedCell) -> dict[str, ComponentConfig[ModelSettings]]:
    """Return {name: config} for the amateur model of the decoder of `cell`, or {} if it has none."""
    decoder = cell.components["decoder"].value
    if not isinstance(decoder, WithAmateur):
        return {}
    name = decoder.amateur
    if not name and "model" in cell.components:
        name = cell.components["model"].value.amateur
    if not name:
        return {}
    return {name: pin_model(resolver.composer, resolve_default(resolver, cell, "model", name))}


def _get_cluster(cell: ResolvedCell) -> ClusterSettings | None:
    if "cluster" not in cell.components:
        return None
    cluster: ClusterSettings = cell.components["cluster"].value
    settings = cell.root.run
    if settings.workers == "all" or ":" in settings.device:
        raise BenchError("a cluster chooses a job's GPUs. Give workers= as a number, and no device=cuda:N.")
    if cluster.executor == "local" and settings.device == "cuda":
        raise BenchError("cluster=local runs on CPUs. For this machine's GPUs, use workers= instead.")
    return cluster


def describe_grids(grids: Sequence[Grid], *, resolve: bool) -> str:
    """Return one YAML document for each cell. Unless `resolve`, an interpolation is shown as written."""
    documents = []
    for grid in grids:
        for cell in grid.cells:
            configs: list[ComponentConfig[Any]] = [grid.model, grid.dataset, cell.method, cell.decoder]
            document: dict[str, Any] = dict(
                zip(COMPONENT_GROUPS, map(_describe_component, configs), strict=True)
            )
            document |= asdict(grid.settings)
            document["fit"] = {"dataset": grid.get_fit_dataset(cell).name, "metric": grid.fit_metric}
            if grid.cluster:
                document["cluster"] = asdict(grid.cluster)
            if not resolve:
                _restore_interpolations(document, cell.interpolations)
            documents.append(document)
    return yaml.dump_all(documents, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)


def _describe_component(config: ComponentConfig[Any]) -> dict[str, Any]:
    searches = {key: config.overrides[key] for key in config.tuned_values}
    return {"name": config.name} | get_setting_values(config.value) | searches


def _restore_interpolations(document: dict[str, Any], interpolations: dict[str, Any]) -> None:
    for key, expression in interpolations.items():
        *parents, leaf_name = key.split(".")
        node = document
        for parent in parents:
            node = node[parent]
        if leaf_name in node and DATA_VARIABLE not in str(expression):  # that default is not the user's
            node[leaf_name] = expression
