"""Compares the engine's scores with the slow reference's, on the tokens that the engine generated."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cale_bench.decoders.base import Decoder
from cale_bench.engine.engine import Engine, release_caches
from cale_bench.engine.jobs import Job
from speed.cells import (
    CAD_DECODER,
    UNMODIFIED_CELL,
    BenchmarkCell,
    create_amplify_method,
    create_dco_cell,
    create_layer_methods,
)
from speed.random_models import ConfigValues, create_random_hf_model, create_random_model
from speed.support_modules import import_support_module
from speed.synthetic_requests import RequestGenerator
from speed.timing import free_memory, print_line
from speed.token_requests import Request, run_jobs

SHALLOW_DEPTH = 4
NEW_TOKEN_COUNT = 3
# Random attention logits have a spread of about 1.5, so Gemma 2's soft cap of 50 would not change them.
LOW_SOFTCAP = 2.0
SPREAD_DTYPES = torch.float32, torch.bfloat16
FLOAT32_TOLERANCE = 1e-3
# The tolerance as a multiple of transformers' rounding error. A generated token has the maximum score, so its
# error is above the average.
ROUNDING_ERROR_FACTOR = 3


class ParityError(Exception):
    pass


class FinishedJob(NamedTuple):
    request: Request
    cell: BenchmarkCell
    job: Job


def create_prefix_sharing_requests(generator: RequestGenerator, row_count: int) -> list[Request]:
    """Return prompts that diverge after a prefix or after a passage, and two choices with a common prefix."""
    prefix = generator.sample_tokens(9)
    passage = generator.sample_tokens(70)
    choice_prefix = generator.sample_tokens(1)
    requests = []
    for index in range(row_count):
        shared_tokens = prefix + passage if index % 3 < 2 else prefix
        request = Request(
            prompt=shared_tokens + generator.sample_tokens(3 + 41 * index),
            max_new_tokens=NEW_TOKEN_COUNT,
            no_context_prompt=generator.sample_tokens(8 + index),
        )
        requests.append(request)
    choices = choice_prefix + generator.sample_tokens(1), choice_prefix + generator.sample_tokens(2)
    return [*requests, replace(requests[0], choices=choices)]


def create_sliding_window_requests(generator: RequestGenerator, sliding_window: int) -> list[Request]:
    """Return requests that exceed `sliding_window` in prefill, in decoding, and before a continuation."""
    long_prompt = generator.sample_tokens(sliding_window + sliding_window // 4)
    return [
        Request(long_prompt, NEW_TOKEN_COUNT),
        Request(long_prompt[: sliding_window - 1], NEW_TOKEN_COUNT),
        Request(long_prompt, choices=(generator.sample_tokens(2),)),
    ]


def format_cell_name(cell: BenchmarkCell) -> str:
    class_names = [type(component).__name__ for component in cell if component not in UNMODIFIED_CELL]
    return "+".join(class_names) or "unmodified"


def run_engine_cases(
    config: ConfigValues,
    device: str,
    dtype: torch.dtype,
    *,
    row_count: int,
    sliding_window: int,
    block_devices: Sequence[str],
) -> dict[str, list[FinishedJob]]:
    """Run each method on a random model, and return the finished jobs by the name of their case."""
    model = create_random_model(config, device, dtype, block_devices)
    generator = RequestGenerator(config["vocab_size"])
    cells = [
        UNMODIFIED_CELL,
        *((method, Decoder()) for method in create_layer_methods(model.depth)),
        create_dco_cell(model.shape),
        (create_amplify_method(model.depth // 2), CAD_DECODER),
    ]
    engine = Engine(model)
    cases: dict[str, list[FinishedJob]] = defaultdict(list)

    def run_cases(requests: list[Request], case_cells: list[BenchmarkCell], name_suffix: str = "") -> None:
        for (request, cell), jobs in run_jobs(engine, model, requests, case_cells).items():
            cases[format_cell_name(cell) + name_suffix] += [FinishedJob(request, cell, job) for job in jobs]

    run_cases(create_prefix_sharing_requests(generator, row_count), cells)
    if sliding_window:
        long_requests = create_sliding_window_requests(generator, sliding_window)
        run_cases(long_requests, [UNMODIFIED_CELL], " past the sliding window")
    return cases


def compute_reference_scores(hf_model: Any, finished_jobs: list[FinishedJob]) -> Tensor:
    """Return the reference's [tokens, vocabulary] scores at each step of each job."""
    reference = import_support_module("reference").ReferenceModel(hf_model)
    step_scores = []
    with torch.device(hf_model.device):
        for request, (method, decoder), job in finished_jobs:
            continuation = job.continuation or None
            for step in range(job.max_new_tokens):
                new_tokens = tuple(job.tokens[:step])
                scores = reference.compute_token_scores(
                    request.prompt, request.no_context_prompt, new_tokens, method, decoder, continuation
                )
                step_scores.append(scores.log_softmax(-1) if continuation else scores)
            reference.forward.cache_clear()  # the cache holds the output of every block
    return torch.stack(step_scores).cpu()


def compute_token_errors(finished_jobs: list[FinishedJob], reference_scores: Tensor) -> Tensor:
    """Return the [tokens] absolute errors of the jobs' scores, given [tokens, vocabulary] `reference_scores`.

    The error of a generated token is at least its distance from the reference's highest score.
    """
    jobs = [finished_job.job for finished_job in finished_jobs]
    tokens = torch.tensor([token for job in jobs for token in job.continuation or job.tokens])
    is_generated = torch.tensor([not job.continuation for job in jobs for _ in job.tokens])
    expected_scores = reference_scores.gather(-1, tokens[:, None])[:, 0]
    actual_scores = torch.tensor([score for job in jobs for score in job.scores])
    distances_from_best = reference_scores.amax(-1) - expected_scores
    return torch.maximum((actual_scores - expected_scores).abs(), is_generated * distances_from_best)


def compute_rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def matches_reference(
    config: ConfigValues,
    device: str,
    dtype: torch.dtype,
    *,
    row_count: int,
    sliding_window: int = 0,
    block_devices: Sequence[str] = (),
) -> bool:
    """Print the error of each case against the float32 reference, and return whether all are in tolerance.

    The engine's blocks are distributed over `block_devices`, if any. The reference stays on `device`.
    """
    cases = run_engine_cases(
        config, device, dtype, row_count=row_count, sliding_window=sliding_window, block_devices=block_devices
    )
    release_caches()
    free_memory()
    hf_model = create_random_hf_model(config, device, dtype)
    same_dtype_scores = {name: compute_reference_scores(hf_model, jobs) for name, jobs in cases.items()}
    if dtype == torch.float32:
        float32_scores = same_dtype_scores
    else:
        hf_model.float()
        float32_scores = {name: compute_reference_scores(hf_model, jobs) for name, jobs in cases.items()}
    errors = {}
    tolerances = {}
    for name, jobs in cases.items():
        errors[name] = compute_rms(compute_token_errors(jobs, float32_scores[name]))
        rounding_error = compute_rms(same_dtype_scores[name] - float32_scores[name])
        tolerances[name] = FLOAT32_TOLERANCE + ROUNDING_ERROR_FACTOR * rounding_error
    passed = all(errors[name] <= tolerances[name] for name in cases)
    details = ", ".join(f"{name} {errors[name]:.2g}/{tolerances[name]:.2g}" for name in cases)
    print_line(f"  {dtype}, {config['num_hidden_layers']} blocks: {'ok' if passed else 'FAILED'}; {details}")
    return passed


def check_parity(config: ConfigValues, device: str) -> None:
    """Raise ParityError if the engine on one device differs from the reference."""
    print_line("  root-mean-square error of scores, measured/tolerance")
    sliding_window = config.get("sliding_window", 0)
    shallow_config = config | {"num_hidden_layers": SHALLOW_DEPTH}
    if "attn_logit_softcapping" in config:
        shallow_config |= {"attn_logit_softcapping": LOW_SOFTCAP, "final_logit_softcapping": 3 * LOW_SOFTCAP}
    results = [
        matches_reference(shallow_config, device, torch.float32, row_count=6, sliding_window=sliding_window),
        # A GPU uses other kernels in bfloat16. At full depth, rounding would hide a small error in them.
        matches_reference(shallow_config, device, torch.bfloat16, row_count=6, sliding_window=sliding_window),
        matches_reference(config, device, torch.bfloat16, row_count=3),
    ]
    free_memory()
    if not all(results):
        raise ParityError("the engine differs from the reference")


def check_multi_gpu_parity(config: ConfigValues, device: str) -> None:
    """Raise ParityError if the engine, with its blocks distributed over all GPUs, differs from the reference.

    With a single GPU, the CPU is the second device, since it needs the same transfers between devices.
    """
    if device == "cpu":
        print_line("  skipped: this check needs a GPU")
        return
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    block_devices = gpus if len(gpus) > 1 else [*gpus, "cpu"]
    print_line(
        f"  over {', '.join(block_devices)}; "
        "root-mean-square error of scores against one device, measured/tolerance"
    )
    shallow_config = config | {"num_hidden_layers": max(SHALLOW_DEPTH, len(block_devices))}
    results = [
        matches_reference(shallow_config, device, dtype, row_count=3, block_devices=block_devices)
        for dtype in SPREAD_DTYPES
    ]
    free_memory()
    if not all(results):
        raise ParityError("the engine on several devices differs from the reference on one device")
