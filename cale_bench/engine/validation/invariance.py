"""Tests whether batched functions are deterministic and compute each row independently of the others.

The outputs for a reference batch are compared with those for the same rows in other batches. Rounding
can differ in all of them: even at a fixed shape, `hidden[mask] @ weight` has a variable row count. So a
difference counts only if it exceeds the function's own response to rounding errors in its input, and
recurs on perturbed inputs, unlike a threshold condition that rounding has changed.

Synthetic inputs cover a wide range of magnitudes. Real inputs meet the conditions that synthetic ones do not.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cale_bench.engine.validation.random_state import serialize_random_state
from cale_bench.utils.errors import is_out_of_memory, summarize_error

ROW_COUNT = 24  # the size of the synthetic reference batch
# The rows of synthetic inputs: the reference batch by ascending magnitude, then two sets of extreme rows.
REFERENCE_ROWS = list(range(ROW_COUNT))
LOW_ROWS = list(range(ROW_COUNT, 2 * ROW_COUNT))
HIGH_ROWS = list(range(2 * ROW_COUNT, 3 * ROW_COUNT))
MIXED_SYNTHETIC_ROWS = REFERENCE_ROWS[::4]  # appended to the real rows, so that some fail a condition
REAL_GROUP_COUNT = 5  # the number of batches that partition the real rows
SINGLE_REAL_ROW_COUNT = 64  # the number of leading real rows that also run alone
CONFIRMATION_COUNT = 8  # the number of perturbed inputs on which a difference must recur
CONFIRMATION_NOISE = 0.03  # relative; several bfloat16 steps, so that the rounding errors are independent
# A function that uses a global random number generator may change its result only rarely.
RANDOM_CALL_COUNT = 200
RANDOM_BUILD_COUNT = 16


class Tolerance(NamedTuple):
    """Thresholds for the relative error between two outputs."""

    repeat: float  # accepted between two calls on the same batch
    batch: float  # accepted between two batches, in addition to the response to `rounding`
    rounding: float  # added to the inputs, to measure how much a function amplifies errors


TOLERANCES = {torch.float32: Tolerance(1e-5, 1e-3, 1e-5), torch.bfloat16: Tolerance(1e-2, 1e-2, 2**-7)}


def get_tolerance(dtype: torch.dtype, device: torch.device) -> Tolerance:
    """Return the tolerance for `dtype`. `repeat` is tighter on a CPU, which has no atomic additions."""
    if device.type == "cpu":
        return TOLERANCES[dtype]._replace(repeat=TOLERANCES[torch.float32].repeat)
    return TOLERANCES[dtype]


class Dependency(Enum):
    """What a row's output must not depend on."""

    CALL = auto()  # random numbers, or state from earlier calls
    BUILD = auto()  # which call of the factory created the function
    OTHER_ROWS = auto()
    ROW_INDEX = auto()
    ROW_COUNT = auto()


class Violation(NamedTuple):
    dependency: Dependency
    function_index: int
    error: str | None = None  # the exception, if the function raised one


class CheckBatch(NamedTuple):
    rows: list[int]  # indices into the inputs
    compared_indices: list[int]  # the indices into `rows` whose outputs are returned
    dependency: Dependency  # what a difference from the reference batch shows

    @property
    def compared_rows(self) -> list[int]:
        return [self.rows[index] for index in self.compared_indices]


def _create_batch(rows: list[int], dependency: Dependency, compared_slice: slice = slice(None)) -> CheckBatch:
    return CheckBatch(rows, list(range(len(rows)))[compared_slice], dependency)


@dataclass(frozen=True)
class CheckSuite:
    """Inputs, and the batches of their rows that are compared."""

    inputs: list[Tensor]
    row_count: int  # the reference batch holds the first `row_count` rows
    batches: list[CheckBatch]
    other_rows: list[int]  # a batch that gives a stateful function another state

    @property
    def reference_batch(self) -> CheckBatch:
        return _create_batch(list(range(self.row_count)), Dependency.CALL)


class InvarianceCheck(ABC):
    """One or more batched functions, with inputs for them."""

    signature: Hashable  # equal for two checks of the same component
    tolerance: Tolerance
    max_row_count: int  # the size of the largest batch that is compared
    has_wide_rows = False  # whether a row is so expensive that fewer synthetic batches are compared
    ranking_only = False  # whether only the order of the values in an output row is used
    function_index = 0  # the index of the function that was called last

    @abstractmethod
    def sample_inputs(self, generator: torch.Generator) -> list[Tensor]:
        """Return CPU tensors with the rows `REFERENCE_ROWS`, `LOW_ROWS` and `HIGH_ROWS`."""

    @abstractmethod
    def get_real_inputs(self) -> list[Tensor]:
        """Return CPU tensors that differ from those of `sample_inputs` only in their rows."""

    @abstractmethod
    def compute_outputs(self, inputs: list[Tensor], batch: CheckBatch) -> list[Tensor]:
        """Return each function's output at `batch.compared_indices`, after `normalize_output`."""

    @abstractmethod
    def measure_error(self, actual: Tensor, expected: Tensor) -> Tensor:
        """Return the relative error of each row."""


def normalize_output(output: Tensor) -> Tensor:
    """Return a finite float32 [rows, values] copy on the CPU, so that NaN and infinity can be compared."""
    values = output.reshape(len(output), -1).float().cpu()
    return values.clamp(-1e30, 1e30).nan_to_num_(nan=-2e30)


def find_violation(build_check: Callable[[], InvarianceCheck]) -> Violation | None:
    """Return the first violation, or None. An exception on a reference batch of real inputs propagates.

    `build_check` is called several times, and must create the checked functions anew on each call.
    """
    generator = torch.Generator().manual_seed(0)
    check = build_check()
    synthetic_inputs = check.sample_inputs(generator)
    with suppress(Exception):  # synthetic rows may be outside the function's domain
        suite = _create_synthetic_suite(synthetic_inputs, check)
        violation = _run_suite(build_check, check, suite, generator)
        if violation or not synthetic_inputs:
            return violation
        suite = _create_real_suite(check.get_real_inputs(), synthetic_inputs, MIXED_SYNTHETIC_ROWS)
        return _run_suite(build_check, check, suite, generator)
    suite = _create_real_suite(check.get_real_inputs(), synthetic_inputs, [])
    return _run_suite(build_check, check, suite, generator)


def _create_synthetic_suite(inputs: list[Tensor], check: InvarianceCheck) -> CheckSuite:
    batches = list(_generate_synthetic_batches(check))
    return CheckSuite(inputs, ROW_COUNT, batches, other_rows=HIGH_ROWS[:2] + LOW_ROWS[:2])


def _generate_synthetic_batches(check: InvarianceCheck) -> Iterator[CheckBatch]:
    """Yield the reference rows next to extreme rows, then reordered, then alone, then in a large batch."""
    half = ROW_COUNT // 2
    quarter = ROW_COUNT // 4
    # With only the low rows or only the high rows retained, a condition on the whole batch changes its value.
    low_slices = [slice(quarter), slice(0, None, 2)]
    high_slices = [slice(-quarter, None), slice(1, None, 2)]
    combinations = [(LOW_ROWS, low_slices), (HIGH_ROWS, high_slices)]
    if not check.has_wide_rows:
        combinations += [(LOW_ROWS, high_slices), (HIGH_ROWS, low_slices)]
    for replacements, slices in combinations:
        for retained in slices:
            rows = list(replacements)
            rows[retained] = REFERENCE_ROWS[retained]
            yield _create_batch(rows, Dependency.OTHER_ROWS, retained)
    rotated_rows = REFERENCE_ROWS[half - 1 :] + REFERENCE_ROWS[: half - 1]
    for rows in (REFERENCE_ROWS[::-1], rotated_rows):
        yield _create_batch(rows, Dependency.ROW_INDEX)
    for row in REFERENCE_ROWS:
        yield _create_batch([row], Dependency.ROW_COUNT)
    repeated_rows = [index % ROW_COUNT for index in range(check.max_row_count)]
    yield _create_batch(repeated_rows, Dependency.ROW_COUNT, slice(-ROW_COUNT, None))


def _create_real_suite(
    real_inputs: list[Tensor], synthetic_inputs: list[Tensor], synthetic_rows: list[int]
) -> CheckSuite:
    """Return a suite that compares the real rows plus `synthetic_rows` with subsets of those rows."""
    pairs = zip(real_inputs, synthetic_inputs, strict=True)
    inputs = [torch.cat([real, synthetic[synthetic_rows]]) for real, synthetic in pairs]
    real_rows = list(range(len(real_inputs[0])))
    row_count = len(inputs[0])
    subsets = [list(range(len(real_rows), row_count))]
    subsets += [[row] for row in real_rows[:SINGLE_REAL_ROW_COUNT]]
    if len(real_rows) > SINGLE_REAL_ROW_COUNT:
        subsets += [real_rows[start::REAL_GROUP_COUNT] for start in range(REAL_GROUP_COUNT)]
    batches = [_create_batch(rows, Dependency.OTHER_ROWS) for rows in subsets if rows]
    return CheckSuite(inputs, row_count, batches, other_rows=real_rows[:4])


def _run_suite(
    build_check: Callable[[], InvarianceCheck],
    check: InvarianceCheck,
    suite: CheckSuite,
    generator: torch.Generator,
) -> Violation | None:
    """Return the first dependency on the call, on the batch or on the build, in that order of precedence."""
    random_state = serialize_random_state()
    expected = check.compute_outputs(suite.inputs, suite.reference_batch)
    uses_random = serialize_random_state() != random_state
    if uses_random:
        violation = _compare_calls(check, suite, expected, max_call_count=RANDOM_CALL_COUNT)
        if violation:
            return violation
    batch_violation = _compare_batches(check, suite, expected, generator)
    # State or a private generator also looks like a dependency on the batch, so it has precedence.
    return (
        _compare_calls(check, suite, expected, max_call_count=1)
        or batch_violation
        or _compare_builds(build_check, check.signature, suite, expected)
    )


def _measure_errors(check: InvarianceCheck, actual: list[Tensor], expected: list[Tensor]) -> Tensor:
    """Return the errors as [functions, rows]. Most rows are equal, and skip the slower `measure_error`."""
    errors = torch.zeros(len(actual), len(actual[0]))
    for index, (output, reference) in enumerate(zip(actual, expected, strict=True)):
        differs = torch.from_numpy((output.numpy() != reference.numpy()).any(-1))
        if differs.any():
            errors[index, differs] = check.measure_error(output[differs], reference[differs])
    return errors


def _find_changed_function(check: InvarianceCheck, suite: CheckSuite, expected: list[Tensor]) -> int | None:
    """Return the index of the first function whose output for the reference batch is not `expected`.

    If a global generator advances during the call, no difference is attributed to rounding.
    """
    if not expected:
        return None
    random_state = serialize_random_state()
    errors = _measure_errors(check, check.compute_outputs(suite.inputs, suite.reference_batch), expected)
    tolerance = check.tolerance.repeat if serialize_random_state() == random_state else 0
    changed = (errors > tolerance).nonzero()
    return int(changed[0, 0]) if len(changed) else None


def _run_other_batch(check: InvarianceCheck, suite: CheckSuite) -> None:
    """Run `suite.other_rows`, so that a stateful function changes its state."""
    with suppress(Exception):  # the rows may be outside the function's domain
        check.compute_outputs(suite.inputs, CheckBatch(suite.other_rows, [0], Dependency.CALL))


def _compare_calls(
    check: InvarianceCheck, suite: CheckSuite, expected: list[Tensor], max_call_count: int
) -> Violation | None:
    """Repeat the reference batch: once, or up to `max_call_count` times if it uses a global generator."""
    _run_other_batch(check, suite)
    for _ in range(max_call_count):
        random_state = serialize_random_state()
        index = _find_changed_function(check, suite, expected)
        if index is not None:
            return Violation(Dependency.CALL, index)
        if serialize_random_state() == random_state:
            break
    return None


def _compare_builds(
    build_check: Callable[[], InvarianceCheck], signature: Hashable, suite: CheckSuite, expected: list[Tensor]
) -> Violation | None:
    """Rebuild the functions and compare their outputs, repeatedly if that uses a global generator."""
    for _ in range(RANDOM_BUILD_COUNT):
        random_state = serialize_random_state()
        check = build_check()
        if check.signature != signature:
            return Violation(Dependency.BUILD, 0)
        _run_other_batch(check, suite)  # a function may cache a value from its first batch
        index = _find_changed_function(check, suite, expected)
        if index is not None:
            is_reproducible = _find_changed_function(build_check(), suite, expected) is None
            uses_random = serialize_random_state() != random_state
            is_cached = is_reproducible and not uses_random
            return Violation(Dependency.CALL if is_cached else Dependency.BUILD, index)
        if serialize_random_state() == random_state:
            break
    return None


def _compare_batches(
    check: InvarianceCheck, suite: CheckSuite, expected: list[Tensor], generator: torch.Generator
) -> Violation | None:
    """Compare each of `suite.batches` with the same rows of the reference batch's outputs, `expected`."""
    if not expected:
        return None
    for batch in suite.batches:
        try:
            actual = check.compute_outputs(suite.inputs, batch)
        except Exception as error:
            if batch.dependency is Dependency.ROW_COUNT and not is_out_of_memory(error):
                description = f"with a batch size of {len(batch.rows)}: {summarize_error(error)}"
                return Violation(batch.dependency, check.function_index, description)
            continue  # the extreme rows may be outside the function's domain
        reference = [output[batch.compared_rows] for output in expected]
        errors = _measure_errors(check, actual, reference)
        differs = errors > check.tolerance.batch
        if check.ranking_only:
            for function_index, row in differs.nonzero().tolist():
                differs[function_index, row] = _is_ranking_changed(
                    check, actual[function_index][row], reference[function_index][row]
                )
        index = _confirm_difference(check, suite, batch, differs, generator)
        if index is not None:
            return Violation(batch.dependency, index)
    return None


def _is_ranking_changed(check: InvarianceCheck, first: Tensor, second: Tensor) -> bool:
    """Return whether two rows order their values differently. A batch-wide temperature keeps the order."""
    # NumPy sorts several times faster than torch on a CPU.
    for values, keys in [(first.numpy(), second.numpy()), (second.numpy(), first.numpy())]:
        reordered = torch.from_numpy(values[keys.argsort()])
        ascending = torch.from_numpy(np.sort(values))
        if check.measure_error(reordered, ascending) > check.tolerance.batch:
            return True
    return False


def _perturb_input(values: Tensor, magnitude: float, generator: torch.Generator) -> Tensor:
    """Multiply each value by 1 +- `magnitude`. Rows share the signs, which are slow to sample."""
    signs = 2 * torch.randint(2, values.shape[1:], generator=generator, dtype=torch.int8) - 1
    return (values * (1 + magnitude * signs)).to(values.dtype)


def _confirm_difference(
    check: InvarianceCheck, suite: CheckSuite, batch: CheckBatch, differs: Tensor, generator: torch.Generator
) -> int | None:
    """Return the index of the first function for which rounding does not explain an entry of `differs`.

    `differs` is [functions, compared rows]. Only the outputs of the rows that still differ are compared.
    """
    for _ in range(CONFIRMATION_COUNT):
        if not differs.any():
            return None
        remaining = differs.any(0).nonzero()[:, 0].tolist()
        batch = batch._replace(compared_indices=[batch.compared_indices[index] for index in remaining])
        reference = suite.reference_batch._replace(compared_indices=batch.compared_rows)
        perturbed = [_perturb_input(values, CONFIRMATION_NOISE, generator) for values in suite.inputs]
        expected = check.compute_outputs(perturbed, reference)
        errors = _measure_errors(check, check.compute_outputs(perturbed, batch), expected)
        differs = differs[:, remaining] & (errors > check.tolerance.batch)
        if differs.any():
            rounded = [
                _perturb_input(values[: suite.row_count], TOLERANCES[values.dtype].rounding, generator)
                for values in perturbed
            ]
            responses = _measure_errors(check, check.compute_outputs(rounded, reference), expected)
            differs &= errors > check.tolerance.batch + 2 * responses
    return int(differs.nonzero()[0, 0]) if differs.any() else None
