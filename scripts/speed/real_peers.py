"""Peers for a real model. Like `RealBenchmark`, they return predictions or indices of the best choices."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from cale_bench.engine.jobs import Tokens
from cale_bench.utils.errors import BenchError
from speed.cells import UNMODIFIED_CELL, BenchmarkCell
from speed.hf_loops import BatchLoop, generate_with_continuous_batching
from speed.peers import Batch, Peer, create_loop_peer, create_sorted_batches, rank_batch_sizes, warm_up_peer
from speed.real_benchmark import RealBenchmark
from speed.token_requests import Request, select_best_choice

BATCH_SIZE_SEARCH_NEW_TOKENS = 24


def _add_prediction_extraction(benchmark: RealBenchmark, peer: Peer) -> Peer:
    """Wrap a `peer` that returns token ids, so that it returns predictions."""

    def run_batch(batch: Batch, cell: BenchmarkCell, batch_size: int) -> list[str]:
        return [
            benchmark.extract_prediction(benchmark.tokenizer.decode(tokens))
            for tokens in peer.run_batch(batch, cell, batch_size)
        ]

    return replace(peer, run_batch=run_batch)


def create_transformers_peer(benchmark: RealBenchmark, loop: BatchLoop, batch_sizes: Sequence[int]) -> Peer:
    return _add_prediction_extraction(benchmark, create_loop_peer(loop, benchmark.hf_model, batch_sizes))


def create_continuous_batching_peer(benchmark: RealBenchmark, batch_sizes: Sequence[int]) -> Peer:
    """Return a peer for `generate_batch`, which refills its batch and so gets all requests in one call.

    Its batch size is selected here, on outputs of at most BATCH_SIZE_SEARCH_NEW_TOKENS tokens.
    """

    def run_batch(batch: Batch, cell: BenchmarkCell, batch_size: int) -> list[list[int]]:
        return generate_with_continuous_batching(benchmark.hf_model, batch, batch_size)

    def create_single_batch(requests: Sequence[Request], batch_size: int) -> list[Batch]:
        return create_sorted_batches(requests, len(requests))

    short_requests = [
        replace(request, max_new_tokens=min(request.max_new_tokens, BATCH_SIZE_SEARCH_NEW_TOKENS))
        for request in benchmark.requests
    ]
    search_peer = Peer(f"generate_batch, first {BATCH_SIZE_SEARCH_NEW_TOKENS} tokens", run_batch, batch_sizes)
    warm_up_peer(search_peer, short_requests, UNMODIFIED_CELL)
    best_batch_size = next(iter(rank_batch_sizes(search_peer, short_requests, UNMODIFIED_CELL)))
    peer = Peer("generate_batch", run_batch, [best_batch_size], create_single_batch)
    return _add_prediction_extraction(benchmark, peer)


def create_lm_eval_batches(requests: Sequence[Request], batch_size: int) -> list[Batch]:
    """Batch `requests` as lm-eval does: all requests of a batch have the same `max_new_tokens`."""
    if requests[0].choices:
        # lm-eval's batch size counts choices, which it sorts within a call. A question has about eight.
        return create_sorted_batches(requests, max(2, batch_size))
    batches = []
    for max_new_tokens in sorted({request.max_new_tokens for request in requests}):
        group = [request for request in requests if request.max_new_tokens == max_new_tokens]
        batches += create_sorted_batches(group, batch_size)
    return batches


def _render_prompts(benchmark: RealBenchmark, lm_eval_model: Any) -> dict[Tokens, str]:
    """Return each prompt's text by its tokens. Raise BenchError if lm-eval would tokenize it differently."""
    prompt_texts = {}
    for request, prompt in zip(benchmark.requests, benchmark.prompts, strict=True):
        text = benchmark.tokenizer.render_prompt(benchmark.task.build_conversation(prompt.row))
        if tuple(lm_eval_model.tok_encode(text)) != request.prompt:
            raise BenchError(
                f"lm-eval tokenizes row {prompt.row.id} differently, so the times would not be comparable."
            )
        prompt_texts[request.prompt] = text
    return prompt_texts


def create_lm_eval_peer(benchmark: RealBenchmark, batch_sizes: Sequence[int]) -> Peer:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it warns when it is passed a loaded model
    lm_eval_model = HFLM(
        benchmark.hf_model,
        tokenizer=str(benchmark.checkpoint.files.fetch_tokenizer()),
        add_bos_token=False if benchmark.tokenizer.chat else None,  # a chat template adds the BOS token
    )
    prompt_texts = _render_prompts(benchmark, lm_eval_model)
    choice_texts = {tokens: text for prompt in benchmark.prompts for text, tokens in prompt.continuations}
    stop_strings = [text for text in ("\n", "\n\n") if benchmark.matches_stop_pattern(f"a{text}")][:1]

    def generate_predictions(batch: Batch) -> list[str]:
        instances = []
        for request in batch:
            options = {"until": stop_strings, "max_gen_toks": request.max_new_tokens, "do_sample": False}
            instances.append(Instance("generate_until", {}, (prompt_texts[request.prompt], options), 0))
        outputs = lm_eval_model.generate_until(instances, disable_tqdm=True)
        return [benchmark.extract_prediction(output) for output in outputs]

    def select_choices(batch: Batch) -> list[int]:
        instances = [
            Instance("loglikelihood", {}, (prompt_texts[request.prompt], choice_texts[choice]), 0)
            for request in batch
            for choice in request.choices
        ]
        scores = (score for score, _ in lm_eval_model.loglikelihood(instances, disable_tqdm=True))
        return [select_best_choice(list(islice(scores, len(request.choices)))) for request in batch]

    def run_batch(batch: Batch, cell: BenchmarkCell, batch_size: int) -> Sequence[object]:
        lm_eval_model.batch_size_per_gpu = batch_size
        return select_choices(batch) if batch[0].choices else generate_predictions(batch)

    return Peer("lm-eval", run_batch, batch_sizes, create_lm_eval_batches)
