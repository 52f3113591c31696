"""Tokenized requests, which are the input of both the engine and its peers, and how the engine runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cale_bench.decoders.base import Decoder, Setup
from cale_bench.engine.engine import Engine
from cale_bench.engine.jobs import Job, Tokens
from cale_bench.engine.model import Model
from cale_bench.engine.sequence import get_common_prefix_length
from cale_bench.methods.base import Method
from speed.cells import BenchmarkCell


@dataclass(frozen=True, eq=False)
class Request:
    """One dataset row as token ids. It is a scoring request if it has `choices`, and otherwise generates."""

    prompt: Tokens
    max_new_tokens: int = 1
    no_context_prompt: Tokens = ()
    choices: tuple[Tokens, ...] = ()
    eos_ids: frozenset[int] = frozenset()
    stop_condition: Callable[[list[int]], bool] | None = None


# A value is the generated tokens, the predicted text, or the index of the choice with the highest score.
RequestOutputs = dict[tuple[Request, BenchmarkCell], object]


def run_jobs(
    engine: Engine, model: Model, requests: Sequence[Request], cells: Sequence[BenchmarkCell]
) -> dict[tuple[Request, BenchmarkCell], list[Job]]:
    """Return the finished jobs of each request and cell: one generation job, or one job per choice."""
    # Cells share computation only if they have the same Edit object.
    methods = dict.fromkeys(method for method, _ in cells)
    edits = {method: method.edit(model) for method in methods}

    def create_jobs(request: Request, method: Method, decoder: Decoder) -> list[Job]:
        branches = decoder.branches(Setup(edits[method], model.shape, scoring=bool(request.choices)))
        streams = tuple(
            branch.create_stream(request.prompt, request.no_context_prompt) for branch in branches
        )
        if request.choices:
            return [
                Job(streams, decoder.continuation_scores, continuation=choice) for choice in request.choices
            ]
        job = Job(
            streams,
            decoder.generation_scores,
            max_new_tokens=request.max_new_tokens,
            eos=request.eos_ids,
            stop_when=request.stop_condition,
        )
        return [job]

    sorted_requests = sorted(requests, key=lambda request: request.prompt)
    jobs = {(request, cell): create_jobs(request, *cell) for request in sorted_requests for cell in cells}
    job_groups = ([job for cell in cells for job in jobs[request, cell]] for request in sorted_requests)
    for _ in engine.run(job_groups):
        pass
    return jobs


def compute_engine_outputs(
    engine: Engine, model: Model, requests: Sequence[Request], cells: Sequence[BenchmarkCell]
) -> RequestOutputs:
    outputs: RequestOutputs = {}
    for key, jobs in run_jobs(engine, model, requests, cells).items():
        if jobs[0].continuation:
            outputs[key] = select_best_choice([sum(job.scores) for job in jobs])
        else:
            outputs[key] = jobs[0].tokens
    return outputs


def select_best_choice(scores: list[float]) -> int:
    """Return the index of the highest score."""
    return scores.index(max(scores))


def count_shared_prefix_tokens(requests: Sequence[Request]) -> int:
    """Return the number of prompt tokens that are saved if each common prefix is computed once."""
    prompts = map(np.array, sorted(request.prompt for request in requests))
    return sum(get_common_prefix_length(first, second) for first, second in pairwise(prompts))
