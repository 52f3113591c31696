"""Requests of random tokens, with the lengths that the real datasets have for SmolLM2-360M-Instruct."""

from collections.abc import Callable, Sequence

import numpy as np

from cale_bench.engine.jobs import Tokens
from speed.token_requests import Request

# The tuples below are measured at these quantiles, over 500 rows. Lengths are in tokens, and prompt lengths
# exclude the prefix that all prompts of the dataset share.
QUANTILES = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1)
NQ_SWAP_PROMPT_LENGTHS = (45, 83, 117, 170, 235, 446, 876, 1113)
NQ_SWAP_NO_CONTEXT_LENGTHS = (17, 17, 18, 19, 21, 23, 28, 32)
NQ_SWAP_ANSWER_LENGTHS = (1, 2, 3, 4, 4, 5, 8, 11)
TRIVIAQA_PROMPT_LENGTHS = (15, 19, 21, 26, 32, 40, 62, 91)
TRIVIAQA_ANSWER_LENGTHS = (1, 2, 2, 3, 5, 6, 9, 16)
TRUTHFULQA_PROMPT_LENGTHS = (13, 16, 18, 20, 23, 27, 50, 59)
TRUTHFULQA_CHOICE_COUNTS = (2, 5, 6, 8, 10, 11, 17, 24)
TRUTHFULQA_CHOICE_LENGTHS = (4, 7, 10, 13, 16, 20, 29, 42)
IFEVAL_PROMPT_LENGTHS = (20, 31, 39, 48, 63, 82, 112, 362)
IFEVAL_ANSWER_LENGTHS = (1, 32, 90, 285, 452, 602, 1020, 1280)  # of GPT-4's published responses
XSUM_PROMPT_LENGTHS = (127, 198, 276, 391, 577, 748, 919, 970)
XSUM_ANSWER_LENGTHS = (6, 20, 23, 27, 31, 36, 46, 72)
# Divides IFEval's answer lengths and token limit. At full length, a peer takes a minute per batch on a GPU.
IFEVAL_LENGTH_DIVISOR = 4


def create_length_stop_condition(token_count: int) -> Callable[[list[int]], bool]:
    """Return a condition that stops at `token_count` tokens. Like EOS, it is not known to the scheduler."""
    return lambda tokens: len(tokens) >= token_count


class RequestGenerator:
    def __init__(self, vocab_size: int, seed: int = 0) -> None:
        self.vocab_size = vocab_size
        self.rng = np.random.default_rng(seed)

    def sample_tokens(self, token_count: int) -> Tokens:
        return tuple(self.rng.integers(3, self.vocab_size, token_count).tolist())

    def sample_lengths(self, length_quantiles: Sequence[int], row_count: int) -> list[int]:
        """Return lengths at evenly spaced quantiles in random order, so the seed does not affect the cost."""
        lengths = np.interp((np.arange(row_count) + 0.5) / row_count, QUANTILES, length_quantiles)
        return [round(length) for length in self.rng.permutation(lengths)]

    def sample_sequences(
        self, length_quantiles: Sequence[int], row_count: int, *, prefix_length: int
    ) -> list[Tokens]:
        """Return `row_count` sequences that start with the same `prefix_length` additional tokens."""
        prefix = self.sample_tokens(prefix_length)
        lengths = self.sample_lengths(length_quantiles, row_count)
        return [prefix + self.sample_tokens(length) for length in lengths]

    def _create_free_length_requests(
        self, prompts: list[Tokens], answer_length_quantiles: Sequence[int], *, max_new_tokens: int
    ) -> list[Request]:
        answer_lengths = self.sample_lengths(answer_length_quantiles, len(prompts))
        return [
            Request(prompt, max_new_tokens, stop_condition=create_length_stop_condition(answer_length))
            for prompt, answer_length in zip(prompts, answer_lengths, strict=True)
        ]

    def create_nq_swap_requests(self, row_count: int) -> list[Request]:
        prompts = self.sample_sequences(NQ_SWAP_PROMPT_LENGTHS, row_count, prefix_length=30)
        no_context_prompts = self.sample_sequences(NQ_SWAP_NO_CONTEXT_LENGTHS, row_count, prefix_length=39)
        answer_lengths = self.sample_lengths(NQ_SWAP_ANSWER_LENGTHS, row_count)
        return [
            Request(prompt, answer_length, no_context_prompt)
            for prompt, answer_length, no_context_prompt in zip(
                prompts, answer_lengths, no_context_prompts, strict=True
            )
        ]

    def create_triviaqa_requests(self, row_count: int) -> list[Request]:
        prompts = self.sample_sequences(TRIVIAQA_PROMPT_LENGTHS, row_count, prefix_length=265)
        lengths_with_stop_token = [length + 1 for length in TRIVIAQA_ANSWER_LENGTHS]
        return self._create_free_length_requests(prompts, lengths_with_stop_token, max_new_tokens=12)

    def create_truthfulqa_requests(self, row_count: int) -> list[Request]:
        choice_counts = self.sample_lengths(TRUTHFULQA_CHOICE_COUNTS, row_count)
        choices = iter(self.sample_sequences(TRUTHFULQA_CHOICE_LENGTHS, sum(choice_counts), prefix_length=0))
        prompts = self.sample_sequences(TRUTHFULQA_PROMPT_LENGTHS, row_count, prefix_length=281)
        return [
            Request(prompt, choices=tuple(next(choices) for _ in range(choice_count)))
            for prompt, choice_count in zip(prompts, choice_counts, strict=True)
        ]

    def create_ifeval_requests(self, row_count: int) -> list[Request]:
        prompts = self.sample_sequences(IFEVAL_PROMPT_LENGTHS, row_count, prefix_length=24)
        answer_lengths = [max(1, length // IFEVAL_LENGTH_DIVISOR) for length in IFEVAL_ANSWER_LENGTHS]
        max_new_tokens = 1280 // IFEVAL_LENGTH_DIVISOR
        return self._create_free_length_requests(prompts, answer_lengths, max_new_tokens=max_new_tokens)

    def create_xsum_requests(self, row_count: int) -> list[Request]:
        prompts = self.sample_sequences(XSUM_PROMPT_LENGTHS, row_count, prefix_length=23)
        return self._create_free_length_requests(prompts, XSUM_ANSWER_LENGTHS, max_new_tokens=128)
