"""The interface through which a method or decoder is fitted to a model. Imports no torch.

A component declares its fitted fields with `fitted_field`, and what it reads with `get_fit_inputs`. The
runner calls `fit` once for each fold and each candidate of a search. Measurements are stored, so only
the first call runs the model.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from cale_bench.core.component import Versioned

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from cale_bench.engine.checkpoint import Checkpoint
    from cale_bench.engine.engine import Engine
    from cale_bench.engine.jobs import Tokens
    from cale_bench.engine.model import Model
    from cale_bench.engine.tokenization.tokenizer import Tokenizer
    from cale_bench.store.schema import Sample
    from cale_bench.tasks.base import Row, Task


class FitModel(Protocol):
    """A loaded model, as a measurement function receives it. It may be in a worker process."""

    checkpoint: Checkpoint
    model: Model
    engine: Engine
    base_tokenizer: Tokenizer

    def get_tokenizer(self, task: Task) -> Tokenizer:
        """Return the tokenizer with the chat setting that applies to `task`."""

    def encode_prompts(self, task: Task, row: Row, *, include_no_context: bool) -> tuple[Tokens, Tokens]:
        """Return the prompt with and without its context. The second is empty unless `include_no_context`."""

    def generate_unmodified(
        self, task: Task, rows: Sequence[Row], title: str
    ) -> Iterator[tuple[Row, Sample]]:
        """Yield the sample of each row under greedy decoding and no method."""


# Yields a JSON value for each row, in any order. It must be picklable, because workers run it.
type RowMeasurement = Callable[[FitModel, "Task", Sequence["Row"]], Iterator[tuple["Row", Any]]]


@dataclass(frozen=True, kw_only=True)
class ArrayMeasurement:
    """A measurement that is too large to keep: each fold's arrays are reduced, and only the result is stored.

    Folds share the arrays of the rows that they have in common, but `reduce` receives one fold at a time.
    """

    name: str  # the prefix of the stored files
    version: int  # increase it when a change alters the result
    title: str  # for the status line
    compute_row_key: Callable[[Row], str]  # a hash of everything that the row contributes
    count_entries: Callable[[Row], int]  # the length of the row's array
    measure: Callable[[FitModel, Sequence[Row]], NDArray[Any]]  # the rows' arrays, concatenated
    reduce: Callable[[Sequence[Row], Sequence[NDArray[Any]]], dict[str, NDArray[Any]]]


class FitData(Protocol):
    """The fitting rows of one fold, and stored measurements of the model. It has no access to test rows."""

    @property
    def rows(self) -> Sequence[Row]:
        """The rows that `FitInputs` requests. Empty if it requests none."""

    @property
    def checkpoint(self) -> Checkpoint:
        """The model that is measured."""

    def measure_rows(
        self, name: str, measure: RowMeasurement, rows: Sequence[Row], task: Task | None = None
    ) -> list[Any]:
        """Return a value for each of `rows`. `measure` runs on those that have none stored under `name`.

        The code of `measure` is not hashed, so `name` must include a version and every setting it reads.
        `task` is for rows that the component creates itself. It defaults to the task of `self.rows`.
        """

    def reduce_arrays(self, measurement: ArrayMeasurement) -> dict[str, NDArray[Any]]:
        """Return the stored result of `measurement` on `self.rows`, and compute it if there is none."""

    def memoize_result[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return `compute()`, which runs once for all the candidates of a search on this fold."""

    def record_fit(self, component: Fittable, rows: Sequence[Row], note: str, **details: Any) -> None:
        """Describe the fitted `component` in run.json: its rows, a note for reports, and JSON details."""


@dataclass(frozen=True)
class FitCost:
    """Work in token passes. One pass is one token through every block of the measured model."""

    batched_passes: float = 0.0
    eager_passes: float = 0.0  # one row at a time, for attention weights or gradients


class FitEstimator(Protocol):
    """The replacement for `FitData` in a dry run. It has a tokenizer, and no weights."""

    @property
    def rows(self) -> Sequence[Row]:
        """The fitting rows of all folds."""

    @property
    def checkpoint(self) -> Checkpoint:
        """The model that would be measured."""

    def count_tokens(self, text: str) -> int:
        """Return the length of `text` with no chat template."""

    def count_prompt_passes(self, rows: Sequence[Row]) -> float:
        """Return the token passes for the prompts of `rows`, with and without their contexts."""

    def add_cost(self, key: Hashable, compute_cost: Callable[[], FitCost]) -> None:
        """Add `compute_cost()` to the estimate, once for each `key`, model and dataset."""


@dataclass(frozen=True, kw_only=True)
class ExternalDataset:
    """A fixed dataset that a component is fitted on, whichever dataset is tested."""

    name: str  # in the `dataset` config group, for `cale-bench download`
    create_task: Callable[[], Task]
    load_rows: Callable[[Path | None], list[Row]]  # takes `data_dir`
    min_row_count: int = 1


@dataclass(frozen=True, kw_only=True)
class FitInputs:
    """What `fit` reads. Planning, `download` and cluster jobs need to know this before it runs."""

    uses_validation_rows: bool = False  # `FitData.rows` are the validation rows of `fit.dataset`
    requires_contexts: bool = False  # the cell is skipped if `fit.dataset` has no contexts
    external_dataset: ExternalDataset | None = None  # `FitData.rows` come from this dataset instead
    measures_amateur: bool = False  # the decoder's amateur is measured, and not the main model


class Fittable(Versioned):
    """The base of methods and decoders. The last three hooks run only if the class has a `fitted_field`."""

    def get_fit_inputs(self) -> FitInputs:
        return FitInputs()

    def validate_fit(self, checkpoint: Checkpoint) -> None:
        """Raise `BenchError` if the settings cannot be fitted on `checkpoint`. No weights are loaded yet."""

    def fit(self, data: FitData) -> Self:
        """Return a copy with its fitted fields set."""
        return self

    def estimate_fit(self, estimator: FitEstimator) -> Self:
        """Add the cost of `fit` to a dry run, which calls this only if a measurement is not stored.

        Return a copy with placeholder values that are the most expensive to test, such as units of block 0.
        """
        return self
