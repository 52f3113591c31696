"""Peers written with transformers alone. Each runs one batch of requests on an unmodified `hf_model`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from inspect import signature
from itertools import islice, zip_longest
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig, StoppingCriteriaList

from cale_bench.engine.jobs import Tokens
from cale_bench.methods.base import Method
from cale_bench.methods.cale import Amplify, Residual
from cale_bench.methods.early_exit import EarlyExit
from speed.cells import BenchmarkCell
from speed.token_requests import Request, select_best_choice

PAD_TOKEN_ID = 0
KV_PAGE_TOKENS = 256
CPU_MAX_BATCH_TOKENS = 512
# cuDNN is excluded: it builds a plan for each new shape, and these loops change shape at every step.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Takes a transformers model, a batch and a cell, and returns one output per request.
BatchLoop = Callable[[Any, Sequence[Request], BenchmarkCell], Sequence[object]]


def find_blocks_attribute(hf_model: Any) -> str:
    """Return the name of the attribute of `hf_model.base_model` that holds the transformer blocks."""
    children = hf_model.base_model.named_children()
    return str(next(name for name, module in children if type(module) is nn.ModuleList))


@contextmanager
def apply_method(hf_model: Any, method: Method) -> Iterator[None]:
    """Enter inference mode with `method` applied through forward hooks. Early Exit removes later blocks."""
    blocks_attribute = find_blocks_attribute(hf_model)
    blocks = getattr(hf_model.base_model, blocks_attribute)
    saved_outputs: dict[str, Tensor] = {}
    with ExitStack() as cleanup, torch.inference_mode(), sdpa_kernel(ATTENTION_BACKENDS):

        def add_output_hook(block: nn.Module, hook: Callable[[Tensor], Tensor | None]) -> None:
            cleanup.enter_context(block.register_forward_hook(lambda module, inputs, hidden: hook(hidden)))

        if isinstance(method, Amplify):
            add_output_hook(blocks[method.block], lambda hidden: method.alpha * hidden)
        elif isinstance(method, Residual):
            add_output_hook(blocks[method.block], lambda hidden: saved_outputs.update(h_l=hidden))
            for block in blocks[method.block + 1 : method.block + 1 + method.span]:
                add_output_hook(block, lambda hidden: hidden + saved_outputs["h_l"])
        elif isinstance(method, EarlyExit):
            cleanup.callback(setattr, hf_model.base_model, blocks_attribute, blocks)
            setattr(hf_model.base_model, blocks_attribute, blocks[: method.block + 1])
        elif method != Method():
            raise ValueError(f"the transformers loops do not implement {method}")
        yield


def pad_left(prompts: Sequence[Tokens], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the input ids and the attention mask, both [prompts, length of the longest prompt]."""
    max_length = max(map(len, prompts))
    input_ids = torch.tensor(
        [(-1,) * (max_length - len(prompt)) + prompt for prompt in prompts], device=device
    )
    return input_ids.masked_fill(input_ids < 0, PAD_TOKEN_ID), (input_ids >= 0).long()


class TokenCollector:
    """Collects the generated tokens of a batch, and ignores those that follow a request's stop."""

    def __init__(self, batch: Sequence[Request]) -> None:
        self.batch = batch
        self.tokens: list[list[int]] = [[] for _ in batch]
        self.is_finished = [False] * len(batch)

    def append_tokens(self, next_tokens: list[int]) -> None:
        for index, (request, token) in enumerate(zip(self.batch, next_tokens, strict=True)):
            if self.is_finished[index] or token in request.eos_ids:
                self.is_finished[index] = True
                continue
            tokens = self.tokens[index]
            tokens.append(token)
            should_stop = request.stop_condition is not None and request.stop_condition(tokens)
            self.is_finished[index] = should_stop or len(tokens) == request.max_new_tokens


class CachedBatch:
    """A left-padded batch of prompts with its KV cache."""

    def __init__(self, hf_model: Any, prompts: Sequence[Tokens]) -> None:
        self.hf_model = hf_model
        # The name of this parameter depends on the version of transformers.
        cache_keyword = "cache" if "cache" in signature(hf_model.forward).parameters else "past_key_values"
        self.cache_argument = {cache_keyword: DynamicCache(config=hf_model.config)}
        self.input_ids, self.attention_mask = pad_left(prompts, hf_model.device)
        self.position_ids = (self.attention_mask.cumsum(-1) - 1).clamp(min=0)

    def compute_logits(self) -> Tensor:
        """Run the tokens that are not yet cached, and return the [batch, vocabulary] next-token logits."""
        output = self.hf_model(
            self.input_ids,
            attention_mask=self.attention_mask,
            position_ids=self.position_ids,
            use_cache=True,
            logits_to_keep=1,
            **self.cache_argument,
        )
        logits: Tensor = output.logits[:, -1]
        return logits

    def append_tokens(self, next_tokens: Tensor) -> None:
        self.input_ids = next_tokens[:, None]
        self.position_ids = self.position_ids[:, -1:] + 1
        self.attention_mask = nn.functional.pad(self.attention_mask, (0, 1), value=1)


def generate_with_kv_cache(hf_model: Any, batch: Sequence[Request], cell: BenchmarkCell) -> list[list[int]]:
    """Generate with an explicit decoding loop, which supports the decoders that contrast two prompts."""
    method, decoder = cell
    streams = [CachedBatch(hf_model, [request.prompt for request in batch])]
    if decoder.reads_no_context:
        streams.append(CachedBatch(hf_model, [request.no_context_prompt for request in batch]))
    collector = TokenCollector(batch)
    with apply_method(hf_model, method):
        while not all(collector.is_finished):
            scores = [stream.compute_logits() for stream in streams]
            if decoder.reads_no_context:  # greedy decoding does not need normalized logits
                scores = [logits.float().log_softmax(-1) for logits in scores]
            next_tokens = decoder.generation_scores(*scores).argmax(-1)
            collector.append_tokens(next_tokens.tolist())
            for stream in streams:
                stream.append_tokens(next_tokens)
    return collector.tokens


def generate_with_hooks(hf_model: Any, batch: Sequence[Request], cell: BenchmarkCell) -> list[list[int]]:
    """Generate with transformers' greedy `generate`, under the method of `cell`."""
    method, _ = cell
    input_ids, attention_mask = pad_left([request.prompt for request in batch], hf_model.device)
    collector = TokenCollector(batch)

    def update_finished_flags(sequences: Tensor, scores: object, **_: object) -> Tensor:
        collector.append_tokens(sequences[:, -1].tolist())
        return torch.tensor(collector.is_finished, device=sequences.device)

    # Discard the checkpoint's sampling settings and stop tokens.
    hf_model.generation_config = GenerationConfig(pad_token_id=PAD_TOKEN_ID)
    with apply_method(hf_model, method):
        hf_model.generate(
            input_ids,
            attention_mask=attention_mask,
            max_new_tokens=max(request.max_new_tokens for request in batch),
            stopping_criteria=StoppingCriteriaList([update_finished_flags]),
        )
    return collector.tokens


def generate_with_continuous_batching(
    hf_model: Any, requests: Sequence[Request], batch_size: int
) -> list[list[int]]:
    """Generate with transformers' `generate_batch`, which runs up to `batch_size` requests at a time.

    It takes one token limit and one set of EOS tokens, so each request's stop is applied afterwards.
    """
    max_new_tokens = max(request.max_new_tokens for request in requests)
    batching_config = ContinuousBatchingConfig(max_requests_per_batch=batch_size)
    if hf_model.device.type == "cpu":  # the defaults allocate most of the memory, and make attention slow
        max_length = max(len(request.prompt) for request in requests) + max_new_tokens
        page_count = batch_size * ceil(max_length / KV_PAGE_TOKENS)
        batching_config.num_blocks = 2 * page_count
        batching_config.max_batch_tokens = CPU_MAX_BATCH_TOKENS
    generation_config = GenerationConfig(
        max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=sorted(requests[0].eos_ids) or -1
    )
    prompts = [list(request.prompt) for request in requests]
    results = hf_model.generate_batch(prompts, generation_config, batching_config).values()
    errors = [result.error for result in results if result.error]
    if errors:  # generate_batch only logs them
        raise RuntimeError(f"generate_batch failed: {errors[0]}")
    collector = TokenCollector(requests)
    for next_tokens in zip_longest(*(result.generated_tokens for result in results)):
        collector.append_tokens(list(next_tokens))
    return collector.tokens


def score_choices(hf_model: Any, batch: Sequence[Request], cell: BenchmarkCell) -> list[int]:
    """Return the index of the most likely choice of each request.

    Each choice is a separate sequence, as in lm-eval. Padding is on the right, so it needs no attention mask.
    """
    method, _ = cell
    pairs = [(request.prompt, choice) for request in batch for choice in request.choices]
    max_length = max(len(prompt + choice) for prompt, choice in pairs)
    min_prompt_length = min(len(prompt) for prompt, _ in pairs)
    scored_positions = range(min_prompt_length, max_length)
    padding = (PAD_TOKEN_ID,) * max_length
    input_ids = torch.tensor([(prompt + choice + padding)[:max_length] for prompt, choice in pairs])
    choice_mask = torch.tensor(
        [
            [0 <= position - len(prompt) < len(choice) for position in scored_positions]
            for prompt, choice in pairs
        ]
    )
    input_ids = input_ids.to(hf_model.device)
    with apply_method(hf_model, method):
        logits = hf_model(input_ids[:, :-1], use_cache=False, logits_to_keep=len(scored_positions)).logits
        log_probs = logits.float().log_softmax(-1).gather(-1, input_ids[:, min_prompt_length:, None])[..., 0]
    choice_scores = iter((log_probs.cpu() * choice_mask).sum(-1).tolist())
    return [select_best_choice(list(islice(choice_scores, len(request.choices)))) for request in batch]
