"""Selects the test rows, and assigns fitting rows to folds so that no fit uses a row that it is tested on."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from cale_bench.core.fit import ExternalDataset, FitInputs
from cale_bench.core.settings import RunSettings
from cale_bench.decoders.base import Branch, Decoder, Setup
from cale_bench.methods.base import Method
from cale_bench.runner.fitting.measurement_cache import MeasurementCache
from cale_bench.runner.spec import ComponentConfig
from cale_bench.runner.variant import Variant
from cale_bench.tasks.base import DatasetSplits, Row, Task
from cale_bench.tasks.data.context_ablation import add_context_ablation_note, apply_context_ablation
from cale_bench.tasks.data.few_shot import add_few_shot_examples
from cale_bench.tasks.data.rows import VALIDATION_ROW_COUNT, exclude_overlapping_rows, shuffle_rows
from cale_bench.utils.errors import BenchError
from cale_bench.utils.number_format import format_count

FOLD_COUNT = 5
MIN_QUESTIONS_TO_CROSS_FIT = 2 * FOLD_COUNT


@dataclass(frozen=True)
class Fold:
    """The rows of one fit, and the test rows that the fit applies to."""

    validation_rows: list[Row]
    held_out_groups: set[str] | None = None  # the `Row.group` of each of its test rows; None for all rows
    revisions: dict[str, str] = field(default_factory=dict)  # of the dataset of `validation_rows`
    external_rows: dict[str, list[Row]] = field(default_factory=dict)  # by the name of each `ExternalDataset`

    def get_fit_rows(self, inputs: FitInputs) -> Sequence[Row]:
        """Return the rows that a component with these `inputs` may be fitted on."""
        if inputs.external_dataset:
            return self.external_rows[inputs.external_dataset.name]
        return self.validation_rows if inputs.uses_validation_rows else []

    def is_test_row(self, row: Row) -> bool:
        return self.held_out_groups is None or row.group in self.held_out_groups


@dataclass(frozen=True, kw_only=True)
class NoContextDecoder(Decoder):
    """Greedy decoding without the context, which determines `dataset.subset`."""

    cache_id = "ClosedBook"
    reads_no_context = True

    def branches(self, setup: Setup) -> tuple[Branch, ...]:
        return (Branch(context=False),)


CLOSED_BOOK_VARIANT = Variant(Method(), NoContextDecoder())


def load_splits(dataset: ComponentConfig[Task], settings: RunSettings) -> DatasetSplits:
    """Load `dataset`, and add its few-shot examples."""
    splits = add_context_ablation_note(dataset.value, dataset.value.load_splits(settings.data_path))
    return add_few_shot_examples(dataset.name, dataset.value, splits, settings.seed)


class DatasetCache:
    """Loads a dataset once for all the models and subsets of a command."""

    def __init__(self) -> None:
        # A list of (key, splits), because a task that holds a dict is not hashable.
        self._entries: list[tuple[object, DatasetSplits]] = []
        self._external_rows: dict[Hashable, list[Row]] = {}

    def load_external_rows(self, dataset: ExternalDataset, settings: RunSettings) -> list[Row]:
        """Return the rows of `dataset`, shuffled by the run's seed."""
        key = dataset, settings.data_path, settings.seed
        if key not in self._external_rows:
            self._external_rows[key] = shuffle_rows(dataset.load_rows(settings.data_path), settings.seed)
        return self._external_rows[key]

    def get_splits(self, dataset: ComponentConfig[Task], settings: RunSettings) -> DatasetSplits:
        key = dataset.name, replace(dataset.value, subset="total"), settings.data_path, settings.seed
        for entry_key, splits in self._entries:
            if entry_key == key:
                return splits
        splits = load_splits(dataset, settings)
        self._entries.append((key, splits))
        return splits


def get_validation_size(settings: RunSettings) -> int:
    """Return `validation`, which defaults to the smaller of `limit` and `VALIDATION_ROW_COUNT`."""
    return settings.validation or min(VALIDATION_ROW_COUNT, settings.limit or VALIDATION_ROW_COUNT)


def list_eligible_rows(
    dataset_name: str, task: Task, splits: DatasetSplits, settings: RunSettings
) -> list[Row]:
    """Return the rows that may be tested, in sampling order and with `dataset.context` applied."""
    if settings.split == "validation":
        if splits.validation is None:
            raise BenchError(
                f"{dataset_name} has no validation split, because every row is tested. Leave out split=."
            )
        rows = shuffle_rows(splits.validation, settings.seed)[: get_validation_size(settings)]
        return apply_context_ablation(dataset_name, task, rows, splits.validation, settings.seed)
    rows = splits.test
    if settings.limit or task.default_test_row_count:
        rows = shuffle_rows(rows, settings.seed)
    return apply_context_ablation(dataset_name, task, rows, splits.test, settings.seed)


def get_requested_row_count(task: Task, settings: RunSettings) -> int | None:
    """Return the number of rows to test, or None for all eligible rows."""
    return settings.limit or (task.default_test_row_count if settings.split == "test" else None)


def sample_test_rows(
    eligible_rows: list[Row], measurements: MeasurementCache, settings: RunSettings
) -> tuple[list[Row], list[str]]:
    """Apply `dataset.subset` and `limit` to `eligible_rows`. Return the rows, and notes for run.json."""
    task = measurements.task
    requested_count = get_requested_row_count(task, settings)
    rows = eligible_rows
    notes = []
    if task.subset != "total":
        default_prompt_measurements = MeasurementCache(
            measurements.store, replace(task, prompt="default"), measurements.session
        )
        rows, subset_note = _select_subset_rows(
            eligible_rows, requested_count or len(eligible_rows), default_prompt_measurements
        )
        notes.append(subset_note)
    if requested_count and len(rows) < requested_count:
        subject = "1 test row is" if len(rows) == 1 else f"{len(rows):,} test rows are"
        notes.append(f"Only {subject} available, of the {requested_count:,} asked for.")
    return rows[:requested_count], notes


def _select_subset_rows(
    eligible_rows: list[Row], requested_count: int, measurements: MeasurementCache
) -> tuple[list[Row], str]:
    """Return the rows of `dataset.subset`, and a note that gives the fraction of known rows.

    A row is known if the unmodified model answers it correctly without its context. Rows are measured in
    batches of increasing size, until `requested_count` of them match.
    """
    selects_known_rows = measurements.task.subset == "known"
    metric = measurements.task.get_subset_metric()
    rows: list[Row] = []
    known_count = measured_count = 0
    while len(rows) < requested_count and measured_count < len(eligible_rows):
        batch = eligible_rows[measured_count : measured_count + max(requested_count, measured_count)]
        scores_by_variant = measurements.get_scores(
            [CLOSED_BOOK_VARIANT], batch, "Asking without the context", metric
        )
        scores = scores_by_variant[CLOSED_BOOK_VARIANT]
        rows += [row for row, score in zip(batch, scores, strict=True) if (score == 1) == selects_known_rows]
        known_count += scores.count(1)
        measured_count += len(batch)
    known_fraction = known_count / measured_count
    return (
        rows,
        f"Known share: {known_fraction:.1%} of the {measured_count:,} rows asked without their context.",
    )


def plan_folds(
    dataset_name: str, splits: DatasetSplits, fit_splits: DatasetSplits | None, settings: RunSettings
) -> list[Fold]:
    """Return one fold, or `FOLD_COUNT` folds for cross-fitting if every fitting question is also tested.

    `splits` are those of the tested dataset. `fit_splits` are those of `fit.dataset`, if that is another one.
    """
    validation_size = get_validation_size(settings)
    source = fit_splits or splits
    candidate_rows = source.test if source.validation is None else source.validation
    candidate_rows = shuffle_rows(candidate_rows, settings.seed)
    candidate_rows = exclude_overlapping_rows(candidate_rows, splits.few_shot_rows)
    if not fit_splits and splits.validation:
        return [Fold(candidate_rows[:validation_size], revisions=source.revisions)]

    scored_rows = splits.test
    if settings.split == "validation" and splits.validation:
        scored_rows = splits.test + splits.validation
    if disjoint_rows := exclude_overlapping_rows(candidate_rows, scored_rows):
        return [Fold(disjoint_rows[:validation_size], revisions=source.revisions)]

    groups = sorted({row.group for row in scored_rows})
    if len(groups) < MIN_QUESTIONS_TO_CROSS_FIT:
        raise BenchError(
            f"{dataset_name} has {format_count(len(groups), 'distinct question')}; "
            f"cross-fitting needs {MIN_QUESTIONS_TO_CROSS_FIT}. "
            "Fit elsewhere with fit.dataset=squad, or leave nothing to fit (method.layer=N, no tune:)."
        )
    folds = []
    for fold_index in range(FOLD_COUNT):
        held_out_groups = set(groups[fold_index::FOLD_COUNT])
        held_out_rows = [row for row in scored_rows if row.group in held_out_groups]
        rows = exclude_overlapping_rows(candidate_rows, held_out_rows)
        if not rows:
            raise BenchError(
                f"no validation row is left to fit on for {dataset_name}. Use another fit.dataset."
            )
        folds.append(Fold(rows[:validation_size], held_out_groups, revisions=source.revisions))
    return folds


def add_external_rows(
    fold: Fold, name: str, external_rows: list[Row], scored_rows: list[Row], max_row_count: int | None
) -> list[Fold]:
    """Return `fold` with rows of the external dataset `name` that share no question with its scored rows.

    If the two datasets mostly overlap, the fold is split in two, and each half is fitted on the other.
    """

    def attach_rows(target_fold: Fold) -> Fold:
        disjoint_rows = exclude_overlapping_rows(
            external_rows, list(filter(target_fold.is_test_row, scored_rows))
        )
        # Sorted, so that seeds that select the same rows give the same fit.
        rows = sorted(disjoint_rows[:max_row_count], key=lambda row: row.id)
        return replace(target_fold, external_rows=target_fold.external_rows | {name: rows})

    fold_rows = list(filter(fold.is_test_row, scored_rows))
    if len(exclude_overlapping_rows(external_rows, fold_rows)) >= len(external_rows) / 2:
        return [attach_rows(fold)]
    groups = sorted({row.group for row in fold_rows})
    return [attach_rows(replace(fold, held_out_groups=set(groups[index::2]))) for index in range(2)]
