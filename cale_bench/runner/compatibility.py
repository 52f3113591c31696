"""Detects cells whose method, decoder, model and dataset are incompatible.

Each public function returns the reason to skip the cell, or None if the cell can run.
"""

from cale_bench.decoders.amateur import WithAmateur
from cale_bench.engine.architectures import Shape
from cale_bench.runner.fitting.search import SearchSpace
from cale_bench.runner.spec import ComponentConfig, Grid
from cale_bench.runner.variant import Variant
from cale_bench.tasks.base import ChoiceTask, DatasetSplits, Task

# A setting, as the user writes it, and the dataset that must have contexts because of it.
type ContextRequirement = tuple[str, ComponentConfig[Task]]


def get_skip_reason(
    search: SearchSpace, grid: Grid, shape: Shape, splits_by_dataset: dict[str, DatasetSplits]
) -> str | None:
    method = search.cell.method
    decoder = search.cell.decoder
    if reason := method.value.get_unsupported_reason(shape):
        return f"method={method.name} cannot apply to {grid.model.name}: {reason} Use another method."
    if isinstance(decoder.value, WithAmateur) and not grid.get_amateur_name(decoder.value):
        return f"decoder={decoder.name} needs a smaller model. Name one with decoder.amateur=NAME."

    datasets = [grid.dataset]  # on which the cell's decoder runs
    if search.tunes_with_decoder:
        datasets.append(search.fit_dataset)
    requirements: list[ContextRequirement] = []
    if grid.dataset.value.prompt != "default":
        requirements.append((f"dataset.prompt={grid.dataset.value.prompt}", grid.dataset))
    if decoder.value.reads_no_context:
        requirements += [(f"decoder={decoder.name}", dataset) for dataset in datasets]
    if requirements and grid.dataset.value.context == "none":
        setting, _ = requirements[0]
        return f"{setting} needs contexts, and dataset.context=none removes them. Try irrelevant."

    # A fit keeps its contexts under dataset.context=none, so its requirements are added after that check.
    requirements += _list_fit_requirements(search)
    skipped_block_reason = _get_search_skipped_block_reason(search, shape, datasets)
    for setting, dataset in requirements:
        if context_reason := get_missing_context_reason(setting, dataset, splits_by_dataset[dataset.name]):
            return context_reason
    return skipped_block_reason


def get_missing_context_reason(
    setting: str, dataset: ComponentConfig[Task], splits: DatasetSplits
) -> str | None:
    """Return a reason that starts with `setting` if no test row of `splits` has a context."""
    if any(row.context for row in splits.test):
        return None
    return f"{setting} needs contexts, and {dataset.name} has none. {dataset.value.missing_context_hint}"


def get_skipped_block_reason(search: SearchSpace, variant: Variant, shape: Shape, task: Task) -> str | None:
    """Return a reason if the method of `variant` exits below a block that its decoder reads."""
    block = variant.get_skipped_block(shape, isinstance(task, ChoiceTask))
    if block is None:
        return None
    return (
        f"decoder={search.cell.decoder.name} reads block {block}, and method={search.cell.method.name} "
        f"stops at block {variant.method.exit}. Pass method.layer={block} or higher."
    )


def _list_fit_requirements(search: SearchSpace) -> list[ContextRequirement]:
    settings = []
    if search.layer_selection == "unsupervised":
        settings.append("method.layer=unsupervised")
    for group, config in ("method", search.cell.method), ("decoder", search.cell.decoder):
        if config.value.get_fit_inputs().requires_contexts:
            settings.append(f"{group}={config.name}")
    return [(setting, search.fit_dataset) for setting in settings]


def _get_search_skipped_block_reason(
    search: SearchSpace, shape: Shape, datasets: list[ComponentConfig[Task]]
) -> str | None:
    """Return the first candidate's reason if every candidate skips a block on one of `datasets`."""

    def get_candidate_reason(variant: Variant) -> str | None:
        reasons = [get_skipped_block_reason(search, variant, shape, dataset.value) for dataset in datasets]
        return max(filter(None, reasons), default=None)

    candidate_reasons = [
        get_candidate_reason(Variant(method, decoder))
        for method in search.methods
        for decoder in search.decoders
    ]
    return candidate_reasons[0] if all(candidate_reasons) else None
