"""The typed description of a command's grids and cells, which `config` builds and `runner` executes."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cale_bench.core.fitted_fields import list_setting_fields
from cale_bench.core.settings import ClusterSettings, CommandSettings, RunSettings
from cale_bench.decoders.amateur import WithAmateur
from cale_bench.decoders.base import Decoder
from cale_bench.methods.base import Method
from cale_bench.models.settings import ModelSettings
from cale_bench.tasks.base import Task

if TYPE_CHECKING:  # they import the hub's client, which takes 0.1 s
    from cale_bench.engine.checkpoint import Checkpoint
    from cale_bench.models.files import ModelFiles


@dataclass(frozen=True)
class ComponentConfig[Component: (ModelSettings, Task, Method, Decoder)]:
    """A named model, dataset, method or decoder, with its settings."""

    name: str
    value: Component
    overrides: dict[str, Any] = field(default_factory=dict)  # settings that differ from the named config
    # The candidate values of each `tune:` setting.
    tuned_values: dict[str, tuple[Any, ...]] = field(default_factory=dict)

    @cached_property
    def fingerprint(self) -> str:
        """A string that is equal for equal configs. It replaces `hash`, which fails on a dict setting."""
        settings = [getattr(self.value, setting.name) for setting in list_setting_fields(self.value)]
        return repr((self.name, settings, self.tuned_values))

    def list_candidates(self) -> list[Component]:
        """Return a copy of `value` for each combination of `tuned_values`."""
        return [
            replace(self.value, **dict(zip(self.tuned_values, values, strict=True)))
            for values in product(*self.tuned_values.values())
        ]


@dataclass(frozen=True)
class Cell:
    """One method with one decoder."""

    method: ComponentConfig[Method]
    decoder: ComponentConfig[Decoder]
    is_requested: bool = True  # False for a baseline cell that is added only for comparison
    # The expression of each interpolated setting by its dotted key, for --cfg job.
    interpolations: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def is_tuned(self) -> bool:
        return bool(self.method.tuned_values or self.decoder.tuned_values)

    @property
    def name(self) -> str:
        return f"{self.method.name}+{self.decoder.name}"


@dataclass(frozen=True)
class Grid:
    """All the requested cells of one model and dataset."""

    model: ComponentConfig[ModelSettings]
    dataset: ComponentConfig[Task]
    cells: list[Cell]
    settings: RunSettings
    command: CommandSettings
    fit_dataset: ComponentConfig[Task] | None = None
    is_fit_dataset_explicit: bool = False  # if False, `fit_dataset` is the task's default
    amateurs: dict[str, ComponentConfig[ModelSettings]] = field(default_factory=dict)
    preloaded_model: ModelFiles | None = None  # for a model that the caller has already loaded
    cluster: ClusterSettings | None = None
    fit_metric: str | None = None  # None: the `fit_metrics` of the dataset that is fitted on

    def resolve_defaults(self, checkpoint: Checkpoint) -> Grid:
        """Return the grid with its datasets' `auto` settings decided for `checkpoint`."""

        def resolve_dataset(dataset: ComponentConfig[Task]) -> ComponentConfig[Task]:
            task = dataset.value.resolve_defaults(checkpoint.uses_chat(dataset.value.is_completion))
            # A table's heading names a departure from the paper's protocol.
            paper_settings = vars(dataset.value.resolve_defaults(chat=False))
            departures = {key: value for key, value in vars(task).items() if value != paper_settings[key]}
            return replace(dataset, value=task, overrides=dataset.overrides | departures)

        fit_dataset = resolve_dataset(self.fit_dataset) if self.fit_dataset else None
        return replace(self, dataset=resolve_dataset(self.dataset), fit_dataset=fit_dataset)

    @property
    def table_key(self) -> str:
        """A key that is equal for the grids of one table, which differ only in `dataset.prompt`."""
        return repr(
            (self.model.name, self.dataset.name, replace(self.dataset.value, prompt="default"), self.settings)
        )

    def list_components(self) -> Iterator[tuple[str, ComponentConfig[Any]]]:
        """Yield each model, dataset, method and decoder with its group."""
        for model in self.model, *self.amateurs.values():
            yield "model", model
        yield "dataset", self.dataset
        if self.fit_dataset:
            yield "dataset", self.fit_dataset
        for cell in self.cells:
            yield "method", cell.method
            yield "decoder", cell.decoder

    def list_relative_paths(self) -> set[str]:
        """Return the settings' values that exist as relative paths."""
        values: list[object] = [self.settings.data_dir]
        for _, config in self.list_components():
            values += [getattr(config.value, setting.name) for setting in list_setting_fields(config.value)]
        texts = [value for value in values if isinstance(value, str)]
        return {text for text in texts if os.path.lexists(text) and not Path(text).is_absolute()}

    def get_amateur_name(self, decoder: Decoder) -> str | None:
        """Return `decoder.amateur`, or else `model.amateur`. Return None if `decoder` uses no amateur."""
        if not isinstance(decoder, WithAmateur):
            return None
        return decoder.amateur or self.model.value.amateur

    def get_fit_dataset(self, cell: Cell) -> ComponentConfig[Task]:
        """Return the dataset that `cell` is fitted on.

        A task's default fit dataset does not apply to a cell with `tune:`, which uses the task's own metric.
        """
        if self.fit_dataset and (self.is_fit_dataset_explicit or not cell.is_tuned):
            return self.fit_dataset
        return self.dataset
