"""Lists the downloads of models, datasets and scorers that a run needs in order to work offline."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from cale_bench.engine.checkpoint import inspect_checkpoint
from cale_bench.models.settings import ModelSettings
from cale_bench.runner.spec import ComponentConfig
from cale_bench.tasks.base import Task


def list_download_steps(
    models: Sequence[ComponentConfig[ModelSettings]],
    datasets: Sequence[ComponentConfig[Task]],
    data_dir: Path | None,
) -> dict[str, Callable[[], object]]:
    """Return a download function for each step name. A function raises BenchError if it fails."""
    steps: dict[str, Callable[[], object]] = {}
    for model in models:
        steps[f"model {model.name}"] = partial(_fetch_model, model)
    for dataset in datasets:
        steps[f"dataset {dataset.name}"] = partial(dataset.value.load_splits, data_dir)
        for scorer in dataset.value.scorers:
            steps[f"scorer of {scorer.metrics[0]}"] = partial(scorer.fetch_files, data_dir)
    return steps


def _fetch_model(model: ComponentConfig[ModelSettings]) -> None:
    files = inspect_checkpoint(model.name, model.value, "cpu").files
    files.fetch_tokenizer()
    files.fetch_weights()
