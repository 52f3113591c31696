"""Runs cale-bench on a real model and dataset, and provides the same rows as token ids for the peers."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from transformers import AutoModelForCausalLM

from cale_bench.config.composer import Composer
from cale_bench.config.grids import build_grids
from cale_bench.runner.inference import InferenceRunner
from cale_bench.runner.pipeline import plan_grids
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.prompts import EncodedPrompt, encode_prompt
from cale_bench.runner.variant import Variant
from cale_bench.store.schema import Sample
from cale_bench.tasks.base import GenerationTask, Row, Task
from cale_bench.utils.errors import BenchError
from speed.cells import BenchmarkCell
from speed.timing import EngineMeasurement, measure_engine, print_line, time_call
from speed.token_requests import Request, RequestOutputs, select_best_choice

DEFAULT_SETTINGS = {"model": "smollm2-360m-instruct", "dataset": "nq_swap"}
WARM_UP_CANDIDATE_COUNT = 64  # the warm-up uses the shortest of this many rows from the end of the dataset
WARM_UP_ROW_COUNT = 2
WARM_UP_NEW_TOKENS = 4


def add_gold_length_default(settings: dict[str, str]) -> dict[str, str]:
    """Default to `dataset.length=gold` on NQ-Swap, as in the paper, even for a model with a chat template."""
    if settings["dataset"] == "nq_swap":
        return {"dataset.length": "gold"} | settings
    return settings


def plan_single_grid(settings: dict[str, str]) -> GridPlan:
    grids = build_grids(Composer(settings))
    if len(grids) > 1:
        raise BenchError("a workload takes one model and one dataset.")
    return plan_grids(grids)[0]


def generate_samples(
    runner: InferenceRunner, task: Task, rows: Sequence[Row], cells: Sequence[BenchmarkCell]
) -> dict[tuple[Row, BenchmarkCell], Sample]:
    """Run `cells` on `rows` as the command does, from tokenization to scoring, but store nothing."""
    variants_by_row = dict.fromkeys(rows, tuple(Variant(*cell) for cell in cells))
    return {
        (row, (variant.method, variant.decoder)): sample
        for row, variant, sample in runner.generate_samples(task, variants_by_row, "  Running")
    }


def count_new_tokens(sample: Sample) -> int:
    """Return the number of tokens that were generated for `sample`, including an EOS token."""
    token_count = len(sample.get("tokens", ()))
    return token_count + 1 if sample.get("stop") == "eos" else token_count


class RealBenchmark:
    """The loaded model and the tokenized rows that `settings` select."""

    def __init__(self, settings: dict[str, str]) -> None:
        plan = plan_single_grid(settings)
        self.checkpoint = plan.checkpoint
        self.task = plan.grid.dataset.value
        self.runner, load_seconds = time_call(partial(InferenceRunner, plan.checkpoint, plan.grid.settings))
        self.tokenizer = self.runner.get_tokenizer(self.task)
        self.stop_pattern = (
            self.task.get_stop_pattern(self.tokenizer.chat) if isinstance(self.task, GenerationTask) else None
        )
        rows = plan.eligible_rows[: plan.grid.settings.limit]
        self.prompts = [self._encode_prompt(row) for row in rows]
        self.requests = [self._create_request(prompt) for prompt in self.prompts]
        self.requests_by_row = dict(zip(rows, self.requests, strict=True))
        candidate_rows = plan.eligible_rows[-WARM_UP_CANDIDATE_COUNT:]
        self.warm_up_rows = sorted(candidate_rows, key=lambda row: len(row.context))[:WARM_UP_ROW_COUNT]
        self.new_token_count = 0  # of the last call to `compute_outputs`
        print_line("  " + " ".join(f"{key}={value}" for key, value in settings.items()))
        print_line(
            f"  loaded in {load_seconds:.1f} s, on {self.runner.model.device} in {self.checkpoint.dtype}"
        )

    def _encode_prompt(self, row: Row) -> EncodedPrompt:
        return encode_prompt(
            self.task, row, self.tokenizer, self.checkpoint.max_sequence_length, include_no_context=True
        )

    def _create_request(self, prompt: EncodedPrompt) -> Request:
        tokens, no_context_tokens = prompt.token_pair
        stop_condition = (
            self.tokenizer.create_stop_condition(self.stop_pattern) if self.stop_pattern else None
        )
        return Request(
            prompt=tokens,
            max_new_tokens=prompt.max_new_tokens,
            no_context_prompt=no_context_tokens,
            choices=tuple(token_ids for _, token_ids in prompt.continuations),
            eos_ids=self.tokenizer.eos_ids,
            stop_condition=stop_condition,
        )

    def matches_stop_pattern(self, output: str) -> bool:
        return bool(self.stop_pattern and re.search(self.stop_pattern, output))

    def extract_prediction(self, output: str) -> str:
        assert isinstance(self.task, GenerationTask)
        return self.task.extract_prediction(output).strip()

    def compute_outputs(self, cells: Sequence[BenchmarkCell]) -> RequestOutputs:
        samples = generate_samples(self.runner, self.task, list(self.requests_by_row), cells)
        self.new_token_count = sum(map(count_new_tokens, samples.values()))
        outputs: RequestOutputs = {}
        for (row, cell), sample in samples.items():
            request = self.requests_by_row[row]
            if row.choices:
                outputs[request, cell] = select_best_choice(sample["logprobs"])
            else:
                outputs[request, cell] = self.extract_prediction(sample["output"])
        return outputs

    def measure_engine(self, cells: Sequence[BenchmarkCell]) -> EngineMeasurement:
        warm_up_task = self.task
        if isinstance(warm_up_task, GenerationTask):
            warm_up_task = replace(warm_up_task, max_new_tokens=WARM_UP_NEW_TOKENS)
        return measure_engine(
            self.requests,
            cells,
            warm_up=partial(generate_samples, self.runner, warm_up_task, self.warm_up_rows, cells),
            run_workload=partial(self.compute_outputs, cells),
        )

    @cached_property
    def hf_model(self) -> Any:
        """An unmodified copy of the model for the peers, with transformers' default attention."""
        model = self.runner.model
        hf_model: Any = AutoModelForCausalLM.from_pretrained(
            self.checkpoint.files.fetch_weights(), dtype=model.dtype
        )
        return hf_model.to(model.device).requires_grad_(False)
