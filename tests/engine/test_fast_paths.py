"""Parity of the code paths that need a GPU, a long shared prefix, a full KV cache or bfloat16."""

import random
from itertools import chain, product
from types import SimpleNamespace

import pytest
import torch

from cale_bench.engine import budget as budget_module
from cale_bench.engine import cuda_graphs, scheduler
from cale_bench.engine import engine as engine_module
from cale_bench.engine.attention import tiled as tiled_attention
from cale_bench.engine.attention import varlen as varlen_attention
from cale_bench.engine.attention.base import AttentionParameters
from cale_bench.engine.kv_cache import get_slot_bytes
from cale_bench.engine.layers import optimized
from cale_bench.engine.layers.lm_head import LMHead
from cale_bench.engine.layers.optimized import UpcastLinear, install_optimized_layers
from cale_bench.engine.loading.parity_check import ParityCheck
from cale_bench.engine.model import Model
from cale_bench.engine.model_runner import Kernels
from tests.engine.test_parity import (
    CAD,
    CALE_A,
    DCO,
    DECODERS,
    DEEP_MODEL_DEPTH,
    GREEDY,
    LAST_TOKEN_CALE_R,
    METHOD_VARIANTS,
    METHODS,
    NO_METHOD,
    PROMPT_PAIRS,
    assert_generation_matches,
    assert_reference_scores,
    create_baseline_components,
    filter_defined_cells,
    get_model_and_reference,
    run_grid,
    run_rows,
    sample_prefix_tree_pairs,
)
from tests.support import fakes
from tests.support.builders import TINY_ARCHITECTURES, build_component, create_tiny_hf_model, sample_tokens

SINGLE_TOKEN_PAIRS = [((token,), (5,)) for token in range(10, 40)]


@pytest.fixture
def fake_cuda_kernels(monkeypatch):
    """Make the engine use CUDA graphs and variable-length attention on the CPU."""

    def select_kernels(shard):
        return Kernels(cuda_graphs.PiecewiseGraphRunner(shard).run_block, varlen_attention.VarlenAttention)

    monkeypatch.setattr(engine_module, "select_kernels", select_kernels)
    monkeypatch.setattr(cuda_graphs, "GraphCapturer", lambda device: fakes.FakeGraphCapturer())
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPH_TOKENS", 128)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", fakes.fake_flash_attention)
    monkeypatch.setattr(varlen_attention, "flex_attention", fakes.fake_flex_attention)
    monkeypatch.setattr(
        varlen_attention,
        "_compile_softcapped_attention",
        lambda: varlen_attention._compute_softcapped_attention,
    )
    monkeypatch.setattr(varlen_attention, "QUERY_BLOCK_SIZE", 4)
    monkeypatch.setattr(varlen_attention, "KEY_BLOCK_SIZE", 8)


def assert_random_grid_matches(architecture, generator, pairs, budget):
    model, reference = get_model_and_reference(architecture, DEEP_MODEL_DEPTH)
    methods, decoders, decoder_variants = create_baseline_components(model)
    all_cells = product(METHODS + METHOD_VARIANTS + methods, DECODERS + decoders + decoder_variants)
    cells = generator.sample(filter_defined_cells(model, all_cells), 3)
    assert_generation_matches(model, reference, pairs, cells, budget, max_new_tokens=3)
    # For DCO with DeCoRe, the float32 reference itself differs from float64 by more than 1e-3.
    assert_reference_scores(model, reference, pairs[:2], cells, budget, tolerance=5e-3)


def get_kv_bytes(token_count, architecture="llama3"):
    """Return the size of the KV cache for `token_count` tokens in the deep tiny model."""
    model, _ = get_model_and_reference(architecture, DEEP_MODEL_DEPTH)
    return token_count * DEEP_MODEL_DEPTH * get_slot_bytes(model)


def assert_pools_did_not_grow(pools):
    assert all(len(pool.kv_buffer) == pool.slot_budget for pool in pools.values())


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
@pytest.mark.parametrize("batch_tokens", [9, 200])
def test_cuda_graphs_with_varlen_attention_match_reference(architecture, batch_tokens, fake_cuda_kernels):
    generator = random.Random(f"{architecture}{batch_tokens}")
    pairs = sample_prefix_tree_pairs(generator)
    assert_random_grid_matches(architecture, generator, pairs, {"batch_tokens": batch_tokens})


def test_block_is_captured_once_for_all_steps(fake_cuda_kernels, record_calls):
    model, reference = get_model_and_reference("llama3")
    captures = record_calls(cuda_graphs.PiecewiseGraphRunner, "_capture_block")
    assert_generation_matches(model, reference, PROMPT_PAIRS[4:], [(DCO, GREEDY)], {}, max_new_tokens=9)
    assert len(captures) == model.depth


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_shared_prefix_is_gathered_once(architecture, monkeypatch, record_calls):
    monkeypatch.setattr(tiled_attention, "MIN_SAVED_BYTES", 0)
    buckets = record_calls(tiled_attention.TiledAttention, "_build_bucket")
    generator = random.Random(architecture)
    prefix = sample_tokens(generator, 100)
    pairs = [
        (prefix + prompt, prefix[:70] + no_context)
        for prompt, no_context in sample_prefix_tree_pairs(generator)
    ]
    assert_random_grid_matches(architecture, generator, pairs, {"batch_tokens": 256})
    assert any(len(tiles) > 1 and prefix_length >= 64 for _, tiles, prefix_length in buckets)


@pytest.mark.slow
@pytest.mark.parametrize(("index", "architecture"), list(enumerate(TINY_ARCHITECTURES)))
def test_preempted_jobs_match_reference(index, architecture, monkeypatch, record_calls):
    monkeypatch.setattr(scheduler, "LOOKAHEAD_TOKENS", 1)
    preemptions = record_calls(scheduler.Scheduler, "preempt_job")
    model, reference = get_model_and_reference(architecture, DEEP_MODEL_DEPTH)
    _, baseline_decoders, _ = create_baseline_components(model)
    decoders = [GREEDY, CAD, *baseline_decoders]
    cells = [(METHODS[index % 3], decoders[index % 9]), (LAST_TOKEN_CALE_R, decoders[index % 9 + 1])]
    budget = {"kv_bytes": get_kv_bytes(100, architecture)}
    assert_generation_matches(model, reference, PROMPT_PAIRS[1:], cells, budget, max_new_tokens=20)
    assert preemptions


@pytest.mark.slow
def test_reserve_is_used_by_long_outputs_but_not_by_new_rows(monkeypatch, record_calls):
    monkeypatch.setattr(scheduler, "LOOKAHEAD_TOKENS", 2)
    monkeypatch.setattr(budget_module, "CPU_KV_BYTES", 2**15)
    steps = record_calls(engine_module, "run_forward_pass")
    preemptions = record_calls(scheduler.Scheduler, "preempt_job")
    model, _ = get_model_and_reference("llama3")

    def run_with_reserve(reserve_bytes):
        monkeypatch.setattr(engine_module, "compute_default_reserve_bytes", lambda _: reserve_bytes)
        steps.clear()
        preemptions.clear()
        run_grid(model, SINGLE_TOKEN_PAIRS, [(NO_METHOD, GREEDY)], max_new_tokens=40)
        _, _, first_sequences, _ = steps[0]
        return SimpleNamespace(
            admitted_count=len(first_sequences), preemption_count=len(preemptions), step_count=len(steps)
        )

    without_reserve = run_with_reserve(0)
    with_reserve = run_with_reserve(2**22)
    assert without_reserve.admitted_count == with_reserve.admitted_count < len(SINGLE_TOKEN_PAIRS)
    assert without_reserve.preemption_count > with_reserve.preemption_count == 0
    assert with_reserve.step_count < without_reserve.step_count


def count_prefix_prefills(monkeypatch, budget):
    """Run rows that share a prefix, and whose jobs finish at different steps.

    For each step that computes the prefix, return the number of sequences that do not have it cached.
    """
    model, reference = get_model_and_reference("llama3", DEEP_MODEL_DEPTH)
    prefix = sample_tokens(random.Random(0), 60)
    rows = [
        [
            (((*prefix, token), (5,)), method, GREEDY, {"max_new_tokens": max_new_tokens})
            for method, max_new_tokens in [(NO_METHOD, 1), (CALE_A, 6), (DCO, 3)]
        ]
        for token in range(10, 16)
    ]
    run_forward_pass = engine_module.run_forward_pass
    prefill_counts = []

    def run_counted_forward_pass(pools, get_kernels, sequences, batch_tokens):
        prefill_counts.append(sum(sequence.cached_length < len(prefix) for sequence in sequences))
        run_forward_pass(pools, get_kernels, sequences, batch_tokens)
        assert_pools_did_not_grow(pools)

    monkeypatch.setattr(engine_module, "run_forward_pass", run_counted_forward_pass)
    for (pair, *cell, options), job in zip(chain(*rows), run_rows(model, rows, budget), strict=True):
        assert job.tokens == reference.generate_tokens(*pair, *cell, options["max_new_tokens"], ())
    return [count for count in prefill_counts if count]


@pytest.mark.slow
@pytest.mark.parametrize(("token_count", "expected"), [(190, [3]), (214, [3]), (178, [2, 1] * 6)])
def test_waiting_row_retains_its_prefix_unless_it_is_split(token_count, expected, monkeypatch):
    assert count_prefix_prefills(monkeypatch, {"kv_bytes": get_kv_bytes(token_count)}) == expected


def test_retained_prefixes_are_released_for_a_row_that_must_be_split(record_calls):
    steps = record_calls(engine_module, "run_forward_pass")
    model, _ = get_model_and_reference("llama3", DEEP_MODEL_DEPTH)
    generator = random.Random(0)
    prefix = sample_tokens(generator, 30)
    methods = [build_component("method", "cale_a", layer=0, alpha=alpha) for alpha in range(2, 16)]
    rows = [
        [
            ((prefix + suffix, (5,)), method, GREEDY, {"max_new_tokens": 4 if method is methods[0] else 1})
            for method in methods
        ]
        for suffix in [(9,), sample_tokens(generator, 90)]
    ]
    run_rows(model, rows, {"kv_bytes": get_kv_bytes(450)})
    pools, _, first_sequences, _ = steps[0]
    assert len(first_sequences) == len(methods)
    assert_pools_did_not_grow(pools)


@pytest.mark.slow
def test_row_larger_than_the_cache_uses_the_reserve_instead_of_splitting(monkeypatch):
    monkeypatch.setattr(budget_module, "CPU_KV_BYTES", get_kv_bytes(70))
    monkeypatch.setattr(engine_module, "compute_default_reserve_bytes", lambda _: get_kv_bytes(200))
    assert count_prefix_prefills(monkeypatch, {}) == [3]


@pytest.mark.slow
def test_preemption_keeps_the_cache_within_its_budget(monkeypatch, record_calls):
    monkeypatch.setattr(scheduler, "LOOKAHEAD_TOKENS", 2)
    steps = record_calls(engine_module, "run_forward_pass")
    model, _ = get_model_and_reference("llama3")
    run_grid(model, SINGLE_TOKEN_PAIRS, [(NO_METHOD, GREEDY)], {"kv_bytes": 2**16}, max_new_tokens=40)
    # Reserving slots for all 40 new tokens would admit only three jobs.
    assert max(len(sequences) for _, _, sequences, _ in steps) > 20
    assert all(pool.kv_buffer.nbytes <= 2**16 for pools, *_ in steps for pool in pools.values())


@pytest.mark.parametrize("row_count", [3, 40])
@pytest.mark.parametrize("is_optimized", [False, True])
def test_bfloat16_lm_head_computes_float32_logits(row_count, is_optimized):
    model = Model(create_tiny_hf_model("gpt2").bfloat16())
    weight = model.lm_head.weight.add_(3).float()
    if is_optimized:
        install_optimized_layers(model)
    hidden = (torch.randn(row_count, 32, generator=torch.Generator().manual_seed(0)) - 1).bfloat16()
    expected = LMHead(weight).compute_float32_logits(hidden.float())
    assert (model.lm_head.compute_logits(hidden) - expected).abs().max() > 0.1
    torch.testing.assert_close(model.lm_head.compute_float32_logits(hidden), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("token_count", [3, 40])
@pytest.mark.parametrize("architecture", ["gpt2", "llama2"])
def test_upcast_linear_rounds_once(architecture, token_count):
    block = Model(create_tiny_hf_model(architecture).bfloat16()).blocks[0]
    layer = block.attn.c_attn if architecture == "gpt2" else block.self_attn.q_proj
    inputs = torch.randn(1, token_count, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    outputs = UpcastLinear(layer)(inputs)
    assert outputs.dtype == torch.bfloat16
    torch.testing.assert_close(outputs.float(), layer.float()(inputs.float()), rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_attention_is_upcast_only_on_a_cpu_without_bfloat16(has_bfloat16, monkeypatch, record_calls):
    monkeypatch.setattr(optimized, "can_pack_weights", lambda device, dtype: has_bfloat16)
    attention_calls = record_calls(tiled_attention, "_compute_tile_attention")
    model = Model(create_tiny_hf_model("llama3").bfloat16())
    ParityCheck(model, [prompt for prompt, _ in PROMPT_PAIRS[:2]]).verify_engine()
    dtypes = {tensor.dtype for query, kv_segments, *_ in attention_calls for tensor in (query, *kv_segments)}
    assert dtypes == {torch.bfloat16 if has_bfloat16 else torch.float32}


def test_bfloat16_attention_is_accurate_for_large_scores():
    """Qwen2's key bias adds hundreds to every score of a row, where bfloat16's resolution is 2 or more."""
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(4, 2, 48, 64, generator=generator)
    kv = torch.randn(2, 8, 96, 64, generator=generator)
    query[..., 0] = 40
    kv[0, ..., 0] = 100
    parameters = AttentionParameters(scale=0.125, sliding_window=None, softcap=None)

    def compute_attention(dtype):
        mask = torch.zeros(2, 48, 96, dtype=dtype)
        return tiled_attention._compute_tile_attention(
            query.bfloat16().to(dtype), [kv.bfloat16().to(dtype)], [mask], parameters
        ).float()

    expected = compute_attention(torch.float32)
    assert (compute_attention(torch.bfloat16) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("free_bytes", "expected"), [(2**20, 64), (6 * 2**30, 2496), (60 * 2**30, 8192)])
def test_default_batch_tokens_depend_on_free_gpu_memory(monkeypatch, free_bytes, expected):
    model = Model(create_tiny_hf_model("llama3"))
    model.device = torch.device("cuda")
    model.config.vocab_size = 128_256
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, 80 * 2**30))
    assert budget_module.compute_default_batch_tokens(model) == expected
