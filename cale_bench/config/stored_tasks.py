"""Rebuilds the task of a stored run. It is looked up by name, so that a run.json cannot import code."""

from collections.abc import Sequence
from typing import Any

from cale_bench.config.composer import Composer
from cale_bench.config.conversion import convert_value
from cale_bench.config.instantiate import ComponentNode
from cale_bench.config.keys import Overrides
from cale_bench.store.run import Run
from cale_bench.tasks.base import Task
from cale_bench.utils.errors import BenchError, make_unknown_name_error


def load_stored_tasks(runs: Sequence[Run], composer: Composer) -> list[Task]:
    """Return each run's task with its stored settings, and with any scorers that the command names."""
    try:
        components = [composer.get_component("dataset", run.record.dataset) for run in runs]
    except BenchError as error:
        raise BenchError(f"{error}\nFor a run on a dataset of your own, pass its --config-dir.") from error
    overrides = {
        key.removeprefix("dataset."): composer.interpolator.substitute_constants(key, text)
        for key, text in composer.explicit_overrides.items()
        if key.startswith("dataset.")
    }
    scorer_keys = {
        key for component in components for key in _get_task_type(component).scorer_selection_settings
    }
    if key := min(overrides.keys() - scorer_keys, default=None):
        if not scorer_keys:
            raise BenchError(f"these runs have no scorer to choose. Leave out dataset.{key}.")
        raise make_unknown_name_error(
            "setting of score:", f"dataset.{key}", [f"dataset.{name}" for name in scorer_keys]
        )
    return [_create_task(component, run, overrides) for component, run in zip(components, runs, strict=True)]


def _get_task_type(component: ComponentNode) -> type[Task]:
    assert issubclass(component.component_type, Task)
    return component.component_type


def _create_task(component: ComponentNode, run: Run, overrides: Overrides) -> Task:
    task_type = _get_task_type(component)
    stored_settings: dict[str, Any] = {**task_type.scoring_settings, **run.record.config.dataset.settings}
    values = {key: value for key, value in component.file_values.items() if key not in stored_settings}
    values |= {key: text for key, text in overrides.items() if key in task_type.scorer_selection_settings}
    settings = {
        key: convert_value(f"dataset.{key}", value, component.annotations[key])
        for key, value in values.items()
    }
    return task_type(**stored_settings | settings)
