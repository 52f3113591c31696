"""An `InferenceRunner` without weights, which counts token passes and runs no job. Imports torch."""

import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from time import perf_counter

import numpy as np

from cale_bench.engine.architectures import get_architecture
from cale_bench.engine.cost import TokenCounter, estimate_passes_per_token
from cale_bench.engine.engine import Engine
from cale_bench.engine.jobs import Job, Stream, Tokens
from cale_bench.engine.loading.loader import load_dummy_model
from cale_bench.engine.model import Model
from cale_bench.engine.sequence import get_common_prefix_length
from cale_bench.engine.tokenization.tokenizer import Tokenizer
from cale_bench.runner.inference import InferenceRunner, JobFactory, JobGroup
from cale_bench.runner.prompts import encode_prompt
from cale_bench.runner.variant import GREEDY_DECODER
from cale_bench.tasks.base import Row, Task

SAMPLED_ROW_COUNT = 64
TIMED_PROMPT_LENGTH = 256  # in tokens
TIMED_BATCH_COUNT = 4


class CostEstimator(InferenceRunner):
    token_passes = 0.0
    decode_passes = 0.0  # the part of `token_passes` that is for generated tokens

    def _load_model(self, device: str) -> tuple[Model, Tokenizer]:
        self.device = device
        return load_dummy_model(self.checkpoint, "meta")

    def run_jobs[Item: Hashable](
        self,
        task: Task,
        work: Mapping[Row, Sequence[Item]],
        make_jobs: JobFactory[Item],
        title: str,
        include_no_context: bool,
    ) -> Iterator[JobGroup[Item]]:
        """Add the cost of `work`, extrapolated from a sample of its rows, and yield nothing.

        The prefix that all sampled prompts share is counted once, and not for each row.
        """
        rows = random.Random(0).sample(list(work), min(SAMPLED_ROW_COUNT, len(work)))
        if not rows:
            return iter(())
        tokenizer = self.get_tokenizer(task)
        max_length = self.checkpoint.max_sequence_length
        prompts = [
            encode_prompt(task, row, tokenizer, max_length, include_no_context=include_no_context)
            for row in rows
        ]
        token_pairs = [prompt.token_pair for prompt in prompts]
        prefix_length = _get_shared_prefix_length([tokens for tokens, _ in token_pairs])
        no_context_prefix_length = _get_shared_prefix_length([tokens for _, tokens in token_pairs])
        scale = len(work) / len(rows)
        for row, prompt, (tokens, no_context_tokens) in zip(rows, prompts, token_pairs, strict=True):
            suffix = _remove_prefix(tokens, prefix_length)
            no_context_suffix = _remove_prefix(no_context_tokens, no_context_prefix_length)
            jobs = [job for item in work[row] for job in make_jobs(item, prompt, suffix, no_context_suffix)]
            self.token_passes += scale * TokenCounter.count_token_passes(jobs, self.model)
            self.decode_passes += scale * sum(
                (job.max_new_tokens - 1) * estimate_passes_per_token(job, self.model)
                for job in jobs
                if not job.continuation
            )
        self.token_passes += (prefix_length + no_context_prefix_length) * max(map(len, work.values()))
        return iter(())

    def measure_seconds_per_pass(self) -> float:
        """Time full prefill batches through one randomly initialized block, on the device of a real run."""
        config_overrides = {
            get_architecture(self.model.config.model_type).depth_key: 1,
            "vocab_size": TIMED_PROMPT_LENGTH,
        }
        model, _ = load_dummy_model(self.checkpoint, self.device, pad_token_id=None, **config_overrides)
        engine = Engine(model, kv_bytes=2**28)
        prompt_length = min(TIMED_PROMPT_LENGTH, self.checkpoint.max_sequence_length)
        prompt_count = engine.batch_tokens // prompt_length
        durations = []
        for _ in range(TIMED_BATCH_COUNT):
            jobs_by_row = [
                [Job((Stream((token,) * prompt_length),), GREEDY_DECODER.scores)]
                for token in range(prompt_count)
            ]
            start_time = perf_counter()
            list(engine.run(jobs_by_row))
            durations.append(perf_counter() - start_time)
        return min(durations) / (prompt_count * prompt_length) * self.model.depth


def _get_shared_prefix_length(sequences: list[Tokens]) -> int:
    """A prefix of the lexicographically first and last sequences is a prefix of all of them."""
    return get_common_prefix_length(np.array(min(sequences)), np.array(max(sequences)))


def _remove_prefix(tokens: Tokens, prefix_length: int) -> Tokens:
    """Return `tokens` without its first `prefix_length` tokens, but always with its last token."""
    return tokens[min(prefix_length, len(tokens) - 1) :]
