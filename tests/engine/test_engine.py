"""The engine's sharing of computation, its memory use and its errors."""

import random
import weakref
from contextlib import ExitStack

import pytest
import torch

from cale_bench.engine.attention import tiled as tiled_attention
from cale_bench.engine.edits import Edit, Site
from cale_bench.engine.engine import Engine
from cale_bench.engine.jobs import Job, Stream
from cale_bench.engine.loading.parity_check import ParityCheck
from cale_bench.engine.model import Model
from cale_bench.utils.errors import BenchError
from tests.support.builders import (
    DEPTH,
    TINY_ARCHITECTURES,
    build_component,
    compute_next_token_log_probs,
    create_job,
    create_prompt_pairs,
    create_tiny_hf_model,
    get_tiny_model,
    sample_tokens,
)

GREEDY = build_component("decoder", "greedy")
PROMPT_PAIR = create_prompt_pairs()[0]
PROMPT, NO_CONTEXT_PROMPT = PROMPT_PAIR
PARITY_CHECK_PROMPTS = [prompt for prompt, _ in create_prompt_pairs()[:2]]


def count_computed_tokens(rows, **budget):
    """Run `rows`, and return the number of tokens that went through each block, and then the LM head."""
    model = get_tiny_model("llama3")
    token_counts = dict.fromkeys([*model.blocks, model.final_norm], 0)

    def count_tokens(module, args):
        token_counts[module] += args[0].shape[-2]

    with ExitStack() as handles:
        for module in token_counts:
            handles.enter_context(module.register_forward_pre_hook(count_tokens))
        list(Engine(model, **budget).run(rows))
    return list(token_counts.values())


def create_edit(method_name, **settings):
    return build_component("method", method_name, **settings).edit(get_tiny_model("llama3"))


def test_blocks_below_an_edit_are_computed_once():
    edits = [
        Edit(),
        create_edit("cale_a", layer=1),
        create_edit("cale_a", layer=2),
        create_edit("early_exit", layer=0),
    ]
    jobs = [create_job(PROMPT_PAIR, edit, GREEDY) for edit in edits]
    length = len(PROMPT)
    assert count_computed_tokens([jobs]) == [length, length, 2 * length, 3 * length, 4]


def test_last_token_edit_shares_the_rest_of_the_prompt():
    edits = [Edit(), create_edit("cale_a", layer=1, positions="last")]
    jobs = [create_job(PROMPT_PAIR, edit, GREEDY) for edit in edits]
    length = len(PROMPT)
    assert count_computed_tokens([jobs]) == [length, length, length + 1, length + 1, 2]


@pytest.mark.parametrize("batch_tokens", [4, 1000])  # shared across steps, and within one step
def test_common_prefix_is_computed_once(batch_tokens):
    rows = [[Job((Stream((*PROMPT, token, 5)),), GREEDY.scores)] for token in range(50, 80)]
    assert count_computed_tokens(rows, batch_tokens=batch_tokens) == [len(PROMPT) + 30 * 2] * DEPTH + [30]


def test_continuations_share_their_prompt():
    jobs = [
        create_job(PROMPT_PAIR, Edit(), GREEDY, continuation=continuation)
        for continuation in [(7, 8, 9), (7, 8, 10), (20, 21)]
    ]
    assert count_computed_tokens([jobs]) == [len(PROMPT) + 3] * DEPTH + [4]


def test_decoders_share_steps_while_their_tokens_are_equal():
    decoders = [
        GREEDY,
        build_component("decoder", "cad", weight=0),
        build_component("decoder", "cad", weight=1e-6),
    ]
    jobs = [create_job((PROMPT, (90, 91)), Edit(), decoder, max_new_tokens=4) for decoder in decoders]
    assert count_computed_tokens([jobs]) == [len(PROMPT) + 2 + 2 * 3] * DEPTH + [2 * 4]


# The smallest budget splits each row into groups of jobs, and the largest holds a few rows.
@pytest.mark.slow
@pytest.mark.parametrize("kv_bytes", range(60_000, 300_000, 30_000))
def test_cache_size_and_read_ahead_do_not_grow_with_the_row_count(kv_bytes):
    generator = random.Random(0)
    decoder = build_component("decoder", "cad")
    edits = [create_edit("cale_a", layer=layer, alpha=alpha) for layer in range(DEPTH) for alpha in (2, 3)]
    row_count = 30
    consumed_rows = []

    def generate_rows():
        for index in range(row_count):
            consumed_rows.append(index)
            pair = PROMPT + sample_tokens(generator, generator.randint(1, 20)), NO_CONTEXT_PROMPT
            yield [create_job(pair, edit, decoder, max_new_tokens=1 + index % 4) for edit in edits]

    engine = Engine(get_tiny_model("llama3"), kv_bytes=kv_bytes)
    for finished_count, _ in enumerate(engine.run(generate_rows())):
        assert len(consumed_rows) <= finished_count // len(edits) + 12
    assert len(consumed_rows) == row_count
    assert engine.pools[engine.model.shards[0]].kv_buffer.nbytes <= kv_bytes


@pytest.mark.parametrize("architecture", ["llama3", "gemma2"])
@pytest.mark.parametrize(
    ("site", "llama_path", "gemma_path"),
    [
        (Site.ATTENTION_INPUT, "input_layernorm", "input_layernorm"),
        (Site.QUERIES, "self_attn.q_proj", "self_attn.q_proj"),
        (Site.HEADS, "self_attn.v_proj", "self_attn.v_proj"),
        (Site.ATTENTION_OUTPUT, "self_attn.o_proj", "self_attn.o_proj"),
        (Site.ATTENTION_UPDATE, "self_attn.o_proj", "post_attention_layernorm"),
        (Site.MLP_NEURONS, "mlp.up_proj", "mlp.up_proj"),
        (Site.MLP_UPDATE, "mlp.down_proj", "post_feedforward_layernorm"),
    ],
)
def test_scaling_a_site_equals_scaling_the_hf_module(architecture, site, llama_path, gemma_path):
    model = get_tiny_model(architecture)
    module = model.blocks[2].get_submodule(gemma_path if architecture == "gemma2" else llama_path)
    with module.register_forward_hook(lambda module, args, output: -2 * output):
        expected = model.hf_model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)
    actual = compute_next_token_log_probs(model, Edit({(site, 2): lambda activation, state: -2 * activation}))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert (actual - compute_next_token_log_probs(model)).abs().max() > 0.05


def test_edits_of_one_stream_apply_in_order():
    def create_output_edit(transform):
        return Edit({(Site.BLOCK_OUTPUT, 1): lambda hidden, state: transform(hidden)})

    model = get_tiny_model("qwen3")
    actual = compute_next_token_log_probs(
        model, create_output_edit(lambda hidden: hidden + 3), create_output_edit(lambda hidden: 2 * hidden)
    )
    expected = compute_next_token_log_probs(model, create_output_edit(lambda hidden: 2 * (hidden + 3)))
    torch.testing.assert_close(actual, expected)


def test_failing_hook_leaves_the_hf_model_unchanged():
    model = get_tiny_model("gpt2")
    expected = model.hf_model(torch.tensor([PROMPT])).logits
    with pytest.raises(ZeroDivisionError):
        compute_next_token_log_probs(model, Edit({(Site.HEADS, 1): lambda heads, state: 1 / 0}))
    assert torch.equal(model.hf_model(torch.tensor([PROMPT])).logits, expected)


def test_hook_on_an_out_of_range_block_raises():
    edit = Edit({(Site.HEADS, DEPTH): lambda heads, state: heads})
    with pytest.raises(BenchError, match="0-3"):
        compute_next_token_log_probs(get_tiny_model("gpt2"), edit)


def test_nan_in_any_stream_raises_with_the_row_name():
    nan_edit = Edit({(Site.BLOCK_OUTPUT, 1): lambda hidden, state: hidden * torch.nan})
    job = Job((Stream(PROMPT), Stream(NO_CONTEXT_PROMPT, (nan_edit,))), GREEDY.scores, name="row q7")
    with pytest.raises(BenchError, match="row q7 are NaN"):
        list(Engine(get_tiny_model("llama3")).run([[job]]))


def test_ties_select_the_lowest_token_id_and_stop_when_ends_the_job():
    def compute_tied_scores(log_p):
        return (torch.arange(log_p.shape[-1]) >= 30).float().expand_as(log_p)

    job = Job(
        (Stream(PROMPT),), compute_tied_scores, max_new_tokens=9, stop_when=lambda tokens: len(tokens) == 2
    )
    list(Engine(get_tiny_model("llama3")).run([[job]]))
    assert (job.tokens, job.stop) == ([30, 30], "text")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parity_check_accepts_correct_attention_and_rejects_incorrect(architecture, dtype, monkeypatch):
    check = ParityCheck(Model(create_tiny_hf_model(architecture).to(dtype)), PARITY_CHECK_PROMPTS)
    check.verify_engine()
    compute_attention = tiled_attention._compute_tile_attention
    monkeypatch.setattr(
        tiled_attention, "_compute_tile_attention", lambda *args: compute_attention(*args).flip(0)
    )
    model_type, _ = TINY_ARCHITECTURES[architecture]
    with pytest.raises(BenchError, match=model_type):
        check.verify_engine()


def test_parity_check_accepts_bfloat16_with_large_attention_scores():
    """Each score gains 1,273, where bfloat16's spacing is 8. Eager attention is 34% off, as on Pythia."""
    hf_model = create_tiny_hf_model("gpt2", scale_attn_by_inverse_layer_idx=False)
    for block in hf_model.transformer.h:
        block.attn.c_attn.weight[:, :64:8] = 0  # the first dimension of each query and key head
        block.attn.c_attn.bias[:64:8] = 60
    ParityCheck(Model(hf_model.bfloat16()), PARITY_CHECK_PROMPTS).verify_engine()


def test_two_models_share_one_budget_and_only_one_engine_holds_a_cache():
    engine = Engine(get_tiny_model("llama3"), kv_bytes=2**20)
    other_engine = Engine(get_tiny_model("qwen3"), kv_bytes=2**20)
    other_model = other_engine.model
    list(other_engine.run([[Job((Stream(PROMPT),), GREEDY.scores)]]))
    other_pool = weakref.ref(other_engine.pools[other_model.shards[0]])
    engine.add_model(other_model)
    list(engine.run([[Job((Stream(PROMPT), Stream(PROMPT, model=other_model)), GREEDY.scores)]]))
    assert other_pool() is None
    assert 0.99 * 2**20 < sum(pool.kv_buffer.nbytes for pool in engine.pools.values()) <= 2**20
