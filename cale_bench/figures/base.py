"""The `Figure` interface, and the inputs, labels and checks that all figures share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar, Literal

from cale_bench.figures.plotting.chart import Chart
from cale_bench.methods.base import Method
from cale_bench.report.labels import format_key_value_pairs
from cale_bench.runner.fitting.measurement_cache import MeasurementCache
from cale_bench.runner.fitting.search import SearchSpace
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.scoring import ScorerManager
from cale_bench.runner.session import ModelSession
from cale_bench.runner.spec import ComponentConfig
from cale_bench.runner.splits import sample_test_rows
from cale_bench.runner.variant import GREEDY_DECODER
from cale_bench.tasks.base import Row
from cale_bench.utils.errors import BenchError

EMPTY_SUBSET_NOTE = "No row is in this subset."


@dataclass(frozen=True, kw_only=True)
class Figure(ABC):
    """A type of figure. Its dataclass fields are the `figure.KEY` settings."""

    # The command's overrides of these keys do not apply to this figure.
    fixed_keys: ClassVar[tuple[str, ...]] = ("method", "decoder", "against")

    def get_run_overrides(self, settings: dict[str, str]) -> list[dict[str, str]]:
        """Return the overrides of each run that the figure needs."""
        return [settings]

    def validate_plans(self, plans: list[GridPlan]) -> None:
        """Raise BenchError if `plans` cannot be drawn. This runs before any weights are loaded.

        The caller prefixes the message with "figure=NAME ".
        """
        for plan in plans:
            if plan.skipped_searches:
                _, skip_reason = plan.skipped_searches[0]
                raise BenchError(f"cannot be drawn: {skip_reason}")
            if any(search.decoders != [GREEDY_DECODER] for search in plan.searches):
                raise BenchError("is drawn under greedy decoding. Remove the decoder from its YAML file.")

    @abstractmethod
    def build_chart(self, plans: list[GridPlan]) -> Chart:
        """Take the measurements that are not cached, and return the data to draw."""


@dataclass(frozen=True)
class FigureInput:
    """One model on one dataset."""

    name: str
    plan: GridPlan
    session: ModelSession
    style_index: int

    @cached_property
    def measurement_cache(self) -> MeasurementCache:
        return MeasurementCache(self.plan.store, self.plan.grid.dataset.value, self.session)

    @cached_property
    def rows(self) -> list[Row]:
        """The test rows of a run with the same settings."""
        return sample_test_rows(self.plan.eligible_rows, self.measurement_cache, self.plan.grid.settings)[0]

    def sample_subset_rows(self, subset: Literal["known", "unknown"]) -> list[Row]:
        """Return the test rows of a run with the same settings and dataset.subset=`subset`."""
        task = replace(self.measurement_cache.task, subset=subset)
        measurement_cache = MeasurementCache(self.plan.store, task, self.session)
        return sample_test_rows(self.plan.eligible_rows, measurement_cache, self.plan.grid.settings)[0]

    def describe_rows(self) -> str:
        grid = self.plan.grid
        return f"{len(self.rows):,} {grid.settings.split} rows of {format_label(grid.dataset)}"


def iterate_figure_inputs(plans: list[GridPlan]) -> Iterator[FigureInput]:
    """Yield an input for each plan. Only one model is in memory, so use each before requesting the next."""
    names = format_input_names(plans)
    settings = plans[0].grid.settings
    for checkpoint, indices in groupby(range(len(plans)), lambda index: plans[index].checkpoint):
        with ModelSession(checkpoint, settings, ScorerManager(settings.device)) as session:
            for index in indices:
                yield FigureInput(names[index], plans[index], session, style_index=index)


def format_input_names(plans: list[GridPlan]) -> list[str]:
    """Return each plan's model name, followed by its model settings, dataset and seed if those vary."""
    model_names = [plan.grid.model.name for plan in plans]
    optional_labels = [
        [format_name_with_settings("", plan.grid.model.overrides) for plan in plans],
        [format_label(plan.grid.dataset) for plan in plans],
        [f"seed={plan.grid.settings.seed}" for plan in plans],
    ]
    varying_labels = [labels for labels in optional_labels if len(set(labels)) > 1]
    return [" ".join(filter(None, parts)) for parts in zip(model_names, *varying_labels, strict=True)]


def format_label(config: ComponentConfig[Any], excluded_keys: Sequence[str] = ()) -> str:
    """Return the component's name followed by its non-default settings."""
    settings = {key: value for key, value in config.overrides.items() if key not in excluded_keys}
    return format_name_with_settings(config.name, settings)


def format_name_with_settings(name: str, settings: dict[str, Any]) -> str:
    return " ".join([name, *format_key_value_pairs(settings)]).strip()


def get_requested_searches(plan: GridPlan) -> list[SearchSpace]:
    """Return the searches of `plan`, except that of a baseline cell which was added automatically."""
    return [search for search in plan.searches if search.cell.is_requested]


def require_method_type(plans: list[GridPlan], method_type: type[Method], example: str) -> None:
    """Raise BenchError unless every requested method is a `method_type` with no `tune:` setting."""
    for plan in plans:
        for search in get_requested_searches(plan):
            if not isinstance(search.cell.method.value, method_type):
                raise BenchError(f"cannot show method={search.cell.method.name}. Use one like {example}.")
            if search.cell.is_tuned:
                raise BenchError("shows each value and tunes none. Leave out tune:, and keep the commas.")


def build_caption(description: str, summaries: Sequence[str], plans: list[GridPlan]) -> str:
    """Join the figure's `description`, the inputs' `summaries` and the datasets' notes into one line."""
    notes = dict.fromkeys(note for plan in plans for note in plan.splits.notes)
    return " ".join(" ".join([description, *summaries, *notes]).split())
