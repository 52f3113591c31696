"""Parity of a model on several simulated GPUs with the same model on the CPU."""

import random
from dataclasses import dataclass
from functools import cache
from itertools import count, product

import pytest
import torch
from speed import parity
from speed.random_models import TINY_CONFIG

from cale_bench.decoders.base import Setup
from cale_bench.engine import budget as budget_module
from cale_bench.engine import engine as engine_module
from cale_bench.engine import hooks, scheduler
from cale_bench.engine.attention import varlen as varlen_attention
from cale_bench.engine.eager_forward import ForwardTrace
from cale_bench.engine.edits import Edit, Site
from cale_bench.engine.engine import Engine
from cale_bench.engine.layers.optimized import install_optimized_layers
from cale_bench.engine.model import Model
from cale_bench.methods.base import Method
from cale_bench.methods.ircan.attribution import compute_attribution
from tests.engine.test_out_of_memory import inject_oom
from tests.engine.test_parity import (
    CAD,
    CALE_R,
    DCO,
    DECODERS,
    DEEP_MODEL_DEPTH,
    EARLY_EXIT,
    GREEDY,
    METHOD_VARIANTS,
    METHODS,
    NO_METHOD,
    PROMPT_PAIRS,
    create_amateur_hf_model,
    create_baseline_components,
    filter_defined_cells,
)
from tests.support import fakes
from tests.support.builders import (
    TINY_ARCHITECTURES,
    build_component,
    create_job_from_branches,
    create_tiny_hf_model,
)
from tests.support.simulated_gpus import simulate_gpus

SUFFICIENT_FREE_BYTES = [2**24] * 4
# GPU indices. GPUs 1 and 2 each have two shards, and the embedding, the final norm and the LM head are
# each on a different GPU from the adjacent modules.
BLOCK_DEVICES = (1, 1, 2, 3, 3, 3, 1, 2)
AMATEUR_BLOCK_DEVICES = (2, 3)
EMBEDDING_DEVICE = 0
FINAL_NORM_DEVICE = 3


@pytest.fixture
def gpus(monkeypatch):
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES) as gpus:
        yield gpus


@pytest.fixture
def no_hook_fallback(monkeypatch):
    """Disable the retry of a hook on `model.device`, which built-in hooks must not need."""
    call_hook = hooks._call_hook_with_device_fallback

    def call_on_activation_device(hook, activation, state, fallback_device):
        return call_hook(hook, activation, state, activation.device)

    monkeypatch.setattr(hooks, "_call_hook_with_device_fallback", call_on_activation_device)


def distribute_model(hf_model, block_devices, embedding_device=EMBEDDING_DEVICE):
    """Move each block to its GPU index or to "cpu". The LM head stays with the embedding."""
    undistributed = Model(hf_model.to(f"cuda:{embedding_device}"))
    modules = [*undistributed.blocks, undistributed.final_norm]
    for module, device in zip(modules, [*block_devices, FINAL_NORM_DEVICE], strict=True):
        module.to(device if device == "cpu" else f"cuda:{device}")
    model = Model(hf_model)
    install_optimized_layers(model)
    return model


def create_main_hf_model(architecture):
    return create_tiny_hf_model(architecture, num_hidden_layers=DEEP_MODEL_DEPTH)


@cache
def get_cpu_models(architecture):
    """Return the main model and the amateur on the CPU."""
    return Model(create_main_hf_model(architecture)), Model(create_amateur_hf_model())


def create_multi_gpu_models(architecture, block_devices=BLOCK_DEVICES):
    """Return the main model and the amateur on the simulated GPUs."""
    model = distribute_model(create_main_hf_model(architecture), block_devices)
    amateur = distribute_model(create_amateur_hf_model(), AMATEUR_BLOCK_DEVICES, embedding_device=1)
    return model, amateur


def run_cells(models, cells, pairs=PROMPT_PAIRS[:2], max_new_tokens=2, **budget):
    """Run a generation job and a scoring job for every pair and cell in one grid, and return the jobs."""
    model, amateur = models
    edits = {method: method.edit(model) for method, _ in cells}
    job_options = {"max_new_tokens": max_new_tokens}, {"continuation": (7, 11)}
    rows = [[] for _ in pairs]
    for (method, decoder), options in product(cells, job_options):
        branches = decoder.branches(Setup(edits[method], model.shape, "continuation" in options, amateur))
        for row, pair in zip(rows, pairs, strict=True):
            row.append(create_job_from_branches(pair, branches, decoder, **options))
    engine = Engine(model, **budget)
    engine.add_model(amateur)
    list(engine.run(rows))
    return [job for row in rows for job in row]


def assert_jobs_match(jobs, expected_jobs):
    assert [job.tokens for job in jobs] == [job.tokens for job in expected_jobs]
    for job, expected_job in zip(jobs, expected_jobs, strict=True):
        assert job.scores == pytest.approx(expected_job.scores, abs=5e-3)


def assert_multi_gpu_matches_cpu(monkeypatch, architecture, cells, block_devices=BLOCK_DEVICES, **options):
    expected = run_cells(get_cpu_models(architecture), cells, **options)
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES):
        actual = run_cells(create_multi_gpu_models(architecture, block_devices), cells, **options)
    assert_jobs_match(actual, expected)


def list_methods_and_decoders(model):
    methods, decoders, decoder_variants = create_baseline_components(model)
    return METHODS + METHOD_VARIANTS + methods, DECODERS + decoders + decoder_variants


def test_simulation_rejects_cross_device_operations(gpus):
    on_gpu_0 = torch.ones(2, device="cuda:0")
    on_gpu_1 = torch.ones(2).to("cuda:1")
    on_cpu = torch.ones(2)
    assert (2 * on_gpu_1[:1]).device == on_gpu_1[torch.tensor([0])].device == torch.device("cuda:1")
    operations = torch.add, lambda *tensors: torch.cat(tensors), lambda index, tensor: tensor[index.long()]
    for operation, other_tensor in product(operations, [on_gpu_1, on_cpu]):
        with pytest.raises(RuntimeError, match="same device"):
            operation(on_gpu_0, other_tensor)


@pytest.mark.slow
def test_every_method_and_decoder_matches_cpu(monkeypatch, no_hook_fallback):
    model, _ = get_cpu_models("llama3")
    methods, decoders = list_methods_and_decoders(model)
    cells = [(method, GREEDY) for method in methods]
    cells += [(CALE_R, decoder) for decoder in decoders if decoder is not GREEDY]
    assert filter_defined_cells(model, cells) == cells
    assert_multi_gpu_matches_cpu(monkeypatch, "llama3", cells)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_every_architecture_matches_cpu_in_small_chunks(monkeypatch, no_hook_fallback, architecture):
    model, _ = get_cpu_models(architecture)
    methods, decoders = list_methods_and_decoders(model)
    cells = random.Random(architecture).sample(filter_defined_cells(model, product(methods, decoders)), 2)
    assert_multi_gpu_matches_cpu(monkeypatch, architecture, cells, pairs=PROMPT_PAIRS[2:4], batch_tokens=16)


def test_blocks_alternating_between_gpu_and_cpu_match_cpu(monkeypatch, no_hook_fallback):
    cells = [(method, CAD) for method in (CALE_R, EARLY_EXIT, DCO)]
    assert_multi_gpu_matches_cpu(monkeypatch, "llama3", cells, block_devices=(0, "cpu") * 4)


@pytest.mark.parametrize("architecture", ["llama3", "gemma2"])
def test_each_gpu_captures_its_graphs_and_runs_fused_attention(monkeypatch, record_calls, architecture):
    cells = [(DCO, GREEDY)]
    expected = run_cells(get_cpu_models(architecture), cells, PROMPT_PAIRS[4:])
    monkeypatch.setattr(varlen_attention, "is_supported", lambda *_: True)
    monkeypatch.setattr(
        varlen_attention,
        "_compile_softcapped_attention",
        lambda: varlen_attention._compute_softcapped_attention,
    )
    captures = record_calls(engine_module.PiecewiseGraphRunner, "_capture_block")
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES, use_cuda_graphs=True) as gpus:
        monkeypatch.setattr(
            torch.ops.aten, "_flash_attention_forward", gpus.wrap_kernel(fakes.fake_flash_attention)
        )
        monkeypatch.setattr(varlen_attention, "flex_attention", gpus.wrap_kernel(fakes.fake_flex_attention))
        actual = run_cells(create_multi_gpu_models(architecture), cells, PROMPT_PAIRS[4:])
    assert_jobs_match(actual, expected)
    assert {(block, runner.device.index) for runner, block, *_ in captures} == set(enumerate(BLOCK_DEVICES))


@dataclass(frozen=True, kw_only=True)
class SingleDeviceMethod(Method):
    """Keeps its vector on `model.device`. One hook modifies its state before the device mismatch occurs."""

    def edit(self, model):
        vector = torch.linspace(-1, 1, 32, device=model.device)

        def save_product(hidden, state):
            state["product"] = hidden * vector
            return hidden

        def add_product(hidden, state):
            return hidden + state.pop("product") + vector

        return Edit({(Site.BLOCK_OUTPUT, 1): save_product, (Site.MLP_UPDATE, 4): add_product}, start=-1)


def test_single_device_method_matches_cpu(monkeypatch):
    cells = [(SingleDeviceMethod(), GREEDY), (NO_METHOD, GREEDY)]
    assert_multi_gpu_matches_cpu(monkeypatch, "llama3", cells)


def test_hook_is_not_retried_after_other_errors(gpus):
    hook_inputs = []

    def raise_shape_error(activation, state):
        hook_inputs.append(activation)
        return activation @ activation[:, :1]

    class FailingMethod(Method):
        def edit(self, model):
            return Edit({(Site.MLP_UPDATE, 4): raise_shape_error})

    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        run_cells(create_multi_gpu_models("llama3"), [(FailingMethod(), GREEDY)])
    assert len(hook_inputs) == 1


def test_cache_size_is_limited_by_the_gpu_with_least_memory_per_block(gpus):
    model, amateur = create_multi_gpu_models("llama3")
    gpus.free_bytes = [2**30, 2**20, 2**19, 2**20]
    engine = Engine(model)
    engine.add_model(amateur)
    bytes_by_gpu = [0] * 4
    token_capacities = set()
    for shard, pool in engine.pools.items():
        bytes_by_gpu[pool.kv_buffer.device.index] += pool.kv_buffer.nbytes
        token_capacities.add(pool.slot_budget // len(shard.blocks))
    assert bytes_by_gpu[0] == 0
    assert bytes_by_gpu[2] == pytest.approx(budget_module.KV_MEMORY_FRACTION * 2**19, rel=0.01)
    assert max(bytes_by_gpu) < budget_module.KV_MEMORY_FRACTION * 2**20
    assert len(token_capacities) == 1


def test_batch_tokens_are_limited_by_the_gpu_with_least_free_memory(gpus):
    model, _ = create_multi_gpu_models("llama3")
    model.config.vocab_size = 128_256
    gpus.free_bytes = [60 * 2**30, 60 * 2**30, 6 * 2**30, 60 * 2**30]
    assert budget_module.compute_default_batch_tokens(model) == 2496


@pytest.mark.slow
def test_pools_stay_within_budget_when_variants_fork_on_the_last_gpu(monkeypatch, record_calls):
    cells = [(build_component("method", "cale_a", layer=6, alpha=alpha), GREEDY) for alpha in (2, 3, 4)]
    pairs = [((token,) * 8, (5,)) for token in range(10, 14)]
    expected = run_cells(get_cpu_models("llama3"), cells, pairs, max_new_tokens=7)
    monkeypatch.setattr(scheduler, "LOOKAHEAD_TOKENS", 1)
    steps = record_calls(engine_module, "run_forward_pass")
    preemptions = record_calls(scheduler.Scheduler, "preempt_job")
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES):
        models = create_multi_gpu_models("llama3", block_devices=(0,) * 7 + (1,))
        actual = run_cells(models, cells, pairs, max_new_tokens=7, kv_bytes=80_000)
    assert_jobs_match(actual, expected)
    assert preemptions
    pools, *_ = steps[-1]
    assert all(len(pool.kv_buffer) == pool.slot_budget for pool in pools.values())


def test_results_match_cpu_after_oom_on_a_later_gpu(monkeypatch):
    cells = [(CALE_R, build_component("decoder", "cd_amateur"))]
    expected = run_cells(get_cpu_models("llama3"), cells)
    call_indices = count()
    errors = inject_oom(
        monkeypatch, Model, "run_block", lambda model, block, *_: block == 4 and next(call_indices) == 1
    )
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES):
        actual = run_cells(create_multi_gpu_models("llama3"), cells)
    assert_jobs_match(actual, expected)
    assert errors


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama3", "gpt2", "phi3"])
def test_attribution_and_attended_positions_match_cpu(monkeypatch, architecture):
    prompt, no_context_prompt = PROMPT_PAIRS[0]

    def compute_measurements(model):
        positions = torch.stack(ForwardTrace(model, prompt).top_attended_positions)
        attribution = compute_attribution(
            model, prompt, no_context_prompt, answer_token=7, steps=2, max_batch_size=8
        )
        return {"attribution": attribution.cpu(), "positions": positions.cpu()}

    expected = compute_measurements(get_cpu_models(architecture)[0])
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES):
        actual = compute_measurements(create_multi_gpu_models(architecture)[0])
    assert expected["attribution"].abs().max() > 1e-5
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(("gpu_count", "devices"), [(1, "cuda:0, cpu"), (3, "cuda:0, cuda:1, cuda:2")])
def test_gpu_check_uses_all_available_devices(monkeypatch, capsys, record_calls, gpu_count, devices):
    create_hf_model = parity.create_random_hf_model
    monkeypatch.setattr(parity, "SPREAD_DTYPES", [torch.float32])
    monkeypatch.setattr(parity, "NEW_TOKEN_COUNT", 1)
    # The simulation does not intercept `with torch.device(...)`, so the model is created on the CPU.
    monkeypatch.setattr(
        parity, "create_random_hf_model", lambda config, device, dtype: create_hf_model(config, "cpu", dtype)
    )
    steps = record_calls(engine_module, "run_forward_pass")
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES[:gpu_count]):
        parity.check_multi_gpu_parity(TINY_CONFIG, "cuda")
    pools, *_ = steps[0]
    assert ", ".join(dict.fromkeys(str(shard.device) for shard in pools)) == devices
    assert ": ok" in capsys.readouterr().out
