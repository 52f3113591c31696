"""Answers a single question with every cell of a grid. Fits are stored, and answers are not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from cale_bench.core.settings import RunSettings
from cale_bench.methods.base import Method
from cale_bench.metrics.text import MEMORISED
from cale_bench.runner.fitting.fitted_cell import fit_cells
from cale_bench.runner.logit_lens import measure_answer_curves
from cale_bench.runner.pipeline import plan_grids
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.scoring import ScorerManager
from cale_bench.runner.session import ModelSession
from cale_bench.runner.spec import ComponentConfig, Grid
from cale_bench.runner.splits import load_splits
from cale_bench.runner.variant import BASELINE_VARIANT, Variant
from cale_bench.store.run import Run
from cale_bench.store.schema import Sample
from cale_bench.tasks.base import DatasetSplits, Row, Task
from cale_bench.tasks.cale.protocol import QuestionTask
from cale_bench.tasks.user.single_question import PLACEHOLDER_FILE_NAME, TypedQuestion
from cale_bench.utils.errors import BenchError


@dataclass(frozen=True)
class CellReply:
    """The answer of one cell. A skipped cell has a `skip_reason` and no `sample`."""

    run: Run  # describes the cell and its fit; it is never stored
    method: Method
    sample: Sample | None
    skip_reason: str | None


@dataclass(frozen=True)
class LogitLensResult:
    """The log-probability of an answer's first token, block by block."""

    token: str
    source_reply: CellReply | None  # the reply that starts with `token`; None for the user's `answer=`
    curves: dict[Method, list[float]]  # ln P(token) at each block that the method runs


@dataclass(frozen=True)
class QuestionResult:
    row: Row
    replies: list[CellReply]
    logit_lens: LogitLensResult | None  # None if there is no answer and every reply is empty


def answer_with_grids(grids: Sequence[Grid], row: Row) -> Iterator[QuestionResult]:
    """Yield the replies of each grid to `row`. All grids are validated before the first one runs."""
    plans = plan_grids([_create_single_row_grid(grid, row) for grid in grids])
    settings = grids[0].settings
    plans_and_grids = zip(plans, grids, strict=True)
    for store, model_group in groupby(plans_and_grids, lambda plan_and_grid: plan_and_grid[0].store):
        session = ModelSession(
            store.checkpoint, replace(settings, out=store.output_directory), ScorerManager(settings.device)
        )
        for plan, grid in model_group:
            yield _answer_question(session, replace(plan, grid=grid.resolve_defaults(store.checkpoint)))
        session.unload_models()


def _create_single_row_grid(grid: Grid, row: Row) -> Grid:
    """Return `grid` with `row` as its only test row. Its dataset provides the prompt and the fitting rows."""
    task = grid.dataset.value
    if task.context != "own":
        raise BenchError('dataset.context is for runs. Here, pass any context="...", or leave it out.')
    if grid.dataset.name == PLACEHOLDER_FILE_NAME:
        splits = DatasetSplits([row], None)
    else:
        splits = apply_dataset_prompt(grid.dataset, grid.settings, [row])
    question_dataset: ComponentConfig[Task] = ComponentConfig(
        "this question", TypedQuestion(template=task, pool=splits, prompt=task.prompt)
    )
    fit_dataset = grid.get_fit_dataset(max(grid.cells, key=lambda cell: cell.is_tuned))
    return replace(grid, dataset=question_dataset, fit_dataset=fit_dataset, is_fit_dataset_explicit=True)


def apply_dataset_prompt(
    dataset: ComponentConfig[Task], settings: RunSettings, rows: list[Row]
) -> DatasetSplits:
    """Return `rows` as a test split, with the system message and the few-shot examples of `dataset`."""
    splits = load_splits(dataset, settings)
    example_row = splits.test[0] if splits.test else rows[0]
    if example_row.choices or example_row.reference.keys() - {MEMORISED}:
        raise BenchError(
            f"a row of {dataset.name} is more than a question and its answer. "
            "Use another dataset, or leave it out."
        )
    check_prompt_includes_context(dataset, rows)
    test_rows = [replace(row, system=example_row.system, demos=example_row.demos) for row in rows]
    return DatasetSplits(test_rows, None, few_shot_rows=splits.few_shot_rows)


def check_prompt_includes_context(dataset: ComponentConfig[Task], rows: list[Row]) -> None:
    """Raise BenchError if one of `rows` has a context that the prompt of `dataset` would omit."""
    task = dataset.value
    for row in rows:
        if not row.context:
            continue
        modified_row = replace(row, context=f"{row.context} and more")
        if task.format_user_turn(row) == task.format_user_turn(modified_row):
            raise BenchError(
                f"the prompt of {dataset.name} does not include a context. {task.missing_context_hint}"
            )


def _answer_question(session: ModelSession, plan: GridPlan) -> QuestionResult:
    (row,) = plan.eligible_rows
    task = plan.grid.dataset.value
    if isinstance(task, QuestionTask) and not row.answers[0]:
        task = replace(task, length="free")
    cells = fit_cells(plan, [row], [], session)
    variants = list(dict.fromkeys(cell.variants[0] for cell in cells if cell.is_runnable))
    samples: dict[Variant, Sample] = {}
    if variants:
        for _, variant, sample in session.inference_runner.generate_samples(
            task, {row: variants}, "Answering"
        ):
            samples[variant] = sample
    replies = [
        CellReply(
            run=Run(cell.directory, cell.record),
            method=cell.variants[0].method,
            sample=samples[cell.variants[0]] if cell.is_runnable else None,
            skip_reason=cell.record.undefined,
        )
        for cell in cells
    ]
    return QuestionResult(row, replies, _compute_logit_lens(session, task, row, replies))


def _select_lens_answer(row: Row, replies: list[CellReply]) -> tuple[str, CellReply | None] | None:
    """Return the answer of `row`, or else the first non-empty output with its reply, or else None.

    `replies[0]` is the baseline cell, and has the lowest priority.
    """
    if row.answers[0]:
        return row.answers[0], None
    for reply in *replies[1:], replies[0]:
        if reply.sample and reply.sample["output"].strip():
            return reply.sample["output"].strip(), reply
    return None


def _compute_logit_lens(
    session: ModelSession, task: Task, row: Row, replies: list[CellReply]
) -> LogitLensResult | None:
    selection = _select_lens_answer(row, replies)
    if selection is None:
        return None
    answer, source_reply = selection
    reply_methods = [reply.method for reply in replies if reply.sample]
    methods = list(dict.fromkeys([BASELINE_VARIANT.method, *reply_methods]))
    answered_row = replace(row, answers=(answer,))
    runner = session.inference_runner
    curves = {
        method: curve for _, method, curve in measure_answer_curves(runner, task, {answered_row: methods})
    }
    tokenizer = runner.get_tokenizer(task)
    answer_prefix = tokenizer.encode_answer_prefix(
        task.format_user_turn(row), task.format_target(answered_row)
    )
    return LogitLensResult(
        token=tokenizer.decode([answer_prefix[-1]]),
        source_reply=source_reply,
        curves={method: curves[method] for method in methods},
    )
