"""Compares the speed of decoders with greedy decoding. Each generates as many tokens per row as greedy does.

The arguments are cale-bench settings.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from speed.cells import UNMODIFIED_CELL
from speed.real_benchmark import (
    DEFAULT_SETTINGS,
    add_gold_length_default,
    count_new_tokens,
    generate_samples,
    plan_single_grid,
)
from speed.timing import measure_seconds

from cale_bench.cli.arguments import parse_arguments
from cale_bench.decoders.base import Decoder, Setup
from cale_bench.engine.edits import Edit
from cale_bench.engine.jobs import Job
from cale_bench.runner.fitting.components import fit_components
from cale_bench.runner.inference import InferenceRunner
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.prompts import EncodedPrompt, encode_prompt
from cale_bench.runner.scoring import ScorerManager
from cale_bench.runner.session import ModelSession
from cale_bench.utils.errors import BenchError

ROUND_COUNT = 2
WARM_UP_ROW_COUNT = 4
LM_HEAD_CHUNK_SIZE = 256


def encode_fixed_length_prompts(runner: InferenceRunner, plan: GridPlan) -> list[EncodedPrompt]:
    """Return the prompts of `plan`, with `max_new_tokens` set to the length of each greedy output."""
    task = plan.grid.dataset.value
    rows = plan.eligible_rows[: plan.grid.settings.limit]
    tokenizer = runner.get_tokenizer(task)
    prompts = []
    for (row, _), sample in generate_samples(runner, task, rows, [UNMODIFIED_CELL]).items():
        prompt = encode_prompt(
            task, row, tokenizer, plan.checkpoint.max_sequence_length, include_no_context=True
        )
        prompts.append(replace(prompt, max_new_tokens=count_new_tokens(sample)))
    return prompts


def fit_decoders(plan: GridPlan, session: ModelSession) -> dict[str, Decoder]:
    """Return each decoder of `plan` by name. Of several candidates or folds, the first is used."""
    decoders = {}
    for search in plan.searches:
        fitted_search, _ = fit_components(plan, search, session)[0]
        decoders[search.cell.decoder.name] = fitted_search.decoders[0]
    return decoders


def run_decoder(runner: InferenceRunner, decoder: Decoder, prompts: list[EncodedPrompt]) -> None:
    amateur = runner.load_amateur(decoder)
    setup = Setup(Edit(), runner.model.shape, scoring=False, amateur=amateur.model if amateur else None)
    branches = decoder.branches(setup)

    def create_job(prompt: EncodedPrompt) -> Job:
        streams = tuple(branch.create_stream(*prompt.token_pair) for branch in branches)
        return Job(streams, decoder.generation_scores, prompt.max_new_tokens)

    sorted_prompts = sorted(prompts, key=lambda prompt: prompt.tokens.tobytes())
    for _ in runner.engine.run([create_job(prompt)] for prompt in sorted_prompts):
        pass


@torch.inference_mode()
def run_lm_head(runner: InferenceRunner, position_count: int) -> None:
    """Run only the LM head's linear layer, on `position_count` random vectors in the model's dtype."""
    model = runner.model
    lm_head = model.hf_model.get_output_embeddings()
    hidden = torch.randn(position_count, lm_head.weight.shape[1], dtype=model.dtype, device=model.device)
    for chunk in hidden.split(LM_HEAD_CHUNK_SIZE):
        lm_head(chunk)


def measure_best_seconds(workloads: Mapping[str, Callable[[], None]]) -> dict[str, float]:
    """Run all `workloads` in each of ROUND_COUNT rounds, and return the shortest time of each."""
    rounds = [
        {name: measure_seconds(workload) for name, workload in workloads.items()} for _ in range(ROUND_COUNT)
    ]
    return {name: min(round_seconds[name] for round_seconds in rounds) for name in workloads}


def main() -> None:
    overrides = parse_arguments(sys.argv[1:]).overrides
    settings = DEFAULT_SETTINGS | {"decoder": "dola_low", "limit": "64"} | overrides
    plan = plan_single_grid(add_gold_length_default(settings))
    session = ModelSession(plan.checkpoint, plan.grid.settings, ScorerManager(plan.grid.settings.device))
    session.add_amateurs(plan.amateur_checkpoints)
    runner = session.inference_runner
    prompts = encode_fixed_length_prompts(runner, plan)
    prompt_token_count = sum(len(prompt.tokens) for prompt in prompts)
    new_token_count = sum(prompt.max_new_tokens for prompt in prompts)

    decoders = fit_decoders(plan, session)
    workloads = {name: partial(run_decoder, runner, decoder, prompts) for name, decoder in decoders.items()}
    for name, decoder in decoders.items():
        run_decoder(runner, decoder, prompts[:WARM_UP_ROW_COUNT])
        if name.startswith("dola"):
            position_count = new_token_count * len(decoder.inner_blocks(plan.checkpoint.shape, scoring=False))
            label = f"{name}'s {position_count:,} extra unembeddings alone"
            workloads[label] = partial(run_lm_head, runner, position_count)
    best_seconds = measure_best_seconds(workloads)

    print("\n" + " ".join(f"{key}={value}" for key, value in settings.items()))
    print(
        f"{len(prompts)} rows: {prompt_token_count:,} prompt tokens and {new_token_count:,} new tokens. "
        f"The best of {ROUND_COUNT} rounds.\n"
    )
    print("| | seconds | time / greedy |\n|---|--:|--:|")
    for name, seconds in best_seconds.items():
        print(f"| {name} | {seconds:.1f} | {seconds / best_seconds['greedy']:.2f} |")


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"error: {error}")
