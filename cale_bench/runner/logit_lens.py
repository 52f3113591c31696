"""Logit-lens measurements: the next-token distribution if the model exited at an intermediate block."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

from cale_bench.engine.edits import Edit
from cale_bench.engine.jobs import Job, Stream, Tokens
from cale_bench.methods.base import Method
from cale_bench.runner.variant import GREEDY_DECODER
from cale_bench.tasks.base import Row, Task

if TYPE_CHECKING:
    from torch import Tensor

    from cale_bench.runner.inference import InferenceRunner
    from cale_bench.runner.prompts import EncodedPrompt


def compute_kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return KL(p || q) as [rows, 1]. Both arguments are [rows, vocabulary]."""
    return (log_p.exp() * (log_p - log_q)).sum(-1, keepdim=True)


def measure_context_divergences(
    runner: InferenceRunner, task: Task, work: Mapping[Row, Sequence[int]]
) -> Iterator[tuple[Row, int, float]]:
    """Yield KL(with context || without context) at the last prompt token, for each row and block."""
    return _measure_divergences(
        runner, task, work, lambda tokens, no_context_tokens: (tokens, no_context_tokens)
    )


def measure_question_divergences(
    runner: InferenceRunner, task: Task, work: Mapping[Row, Sequence[int]]
) -> Iterator[tuple[Row, int, float]]:
    """Yield KL(without context || empty input) at the last prompt token, for each row and block."""
    empty_input = runner.get_tokenizer(task).encode_plain("")
    return _measure_divergences(
        runner, task, work, lambda _, no_context_tokens: (no_context_tokens, empty_input)
    )


def _measure_divergences(
    runner: InferenceRunner,
    task: Task,
    work: Mapping[Row, Sequence[int]],
    select_inputs: Callable[[Tokens, Tokens], tuple[Tokens, Tokens]],
) -> Iterator[tuple[Row, int, float]]:
    """`select_inputs` maps the prompts with and without context to the inputs of p and q."""
    edits_by_block = [(Edit(exit=block),) for block in range(runner.model.depth)]

    def create_jobs(
        block: int, prompt: EncodedPrompt, tokens: Tokens, no_context_tokens: Tokens
    ) -> list[Job]:
        streams = tuple(
            Stream(input_tokens, edits_by_block[block])
            for input_tokens in select_inputs(tokens, no_context_tokens)
        )
        return [Job(streams, compute_kl_divergence, name=f"row {prompt.row.id}")]

    for row, _, block, (job,) in runner.run_jobs(
        task, work, create_jobs, "Measuring KL by layer", include_no_context=True
    ):
        yield row, block, job.scores[0]


def measure_answer_curves(
    runner: InferenceRunner, task: Task, work: Mapping[Row, Sequence[Method]]
) -> Iterator[tuple[Row, Method, list[float]]]:
    """Yield, for each row and method, ln P(the answer's first token) at each block that the method runs."""
    model = runner.model
    tokenizer = runner.get_tokenizer(task)
    exit_edits = [Edit(exit=block) for block in range(model.depth)]

    @cache
    def get_method_edit(method: Method) -> Edit:
        return method.edit(model)

    def create_jobs(
        method: Method, prompt: EncodedPrompt, tokens: Tokens, no_context_tokens: Tokens
    ) -> list[Job]:
        answer_prefix = tokenizer.encode_answer_prefix(
            task.format_user_turn(prompt.row), task.format_target(prompt.row)
        )
        block_count = model.depth if method.exit is None else method.exit + 1
        return [
            Job(
                (Stream(tokens, (get_method_edit(method), exit_edit)),),
                GREEDY_DECODER.scores,
                continuation=answer_prefix,
                name=f"row {prompt.row.id}",
            )
            for exit_edit in exit_edits[:block_count]
        ]

    for row, _, method, jobs in runner.run_jobs(
        task, work, create_jobs, "Measuring the answer's probability by layer", include_no_context=False
    ):
        yield row, method, [job.scores[-1] for job in jobs]
