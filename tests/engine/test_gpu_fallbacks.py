"""Injects failures into each CUDA fast path on a simulated GPU. Runs must fall back to the portable path."""

import gc
import json
import os
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

import cale_bench
from cale_bench.engine import cuda_graphs
from cale_bench.engine.attention import varlen as varlen_attention
from cale_bench.engine.attention.varlen import VarlenAttention, VarlenBatch
from cale_bench.engine.devices import selection
from cale_bench.engine.kv_cache import KVPool
from cale_bench.engine.layers import optimized
from cale_bench.engine.layers.lm_head import LMHead
from cale_bench.engine.layers.optimized import CudaLMHead
from cale_bench.engine.loading.fast_path_checks import verify_fast_paths
from cale_bench.engine.model import Model
from cale_bench.store.cell_writer import CellWriter
from tests.support import fakes
from tests.support.builders import TINY_ARCHITECTURES, create_tiny_hf_model, read_stored_cells
from tests.support.simulated_gpus import SimulatedGraphCapturer, simulate_gpus
from tests.support.tiny_checkpoints import TOKENIZER_VOCABULARY_SIZE, save_checkpoint_with_tokenizer

SETTINGS = ("model.dtype=bfloat16", "limit=3")
# Makes a child process report a fallback. An import hook applies the patch, so that child processes that run
# no model do not spend seconds importing torch.
SITECUSTOMIZE_SOURCE = """
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class PatchingLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        module.InferenceRunner.fallbacks = {"cuda_graphs": "injected failure"}


class PatchingFinder:
    def find_spec(self, name, path, target=None):
        if name != "cale_bench.runner.inference":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = PatchingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, PatchingFinder())
"""


@pytest.fixture
def simulated_gpu(monkeypatch):
    """One simulated GPU on which all three fast paths are available and correct."""
    monkeypatch.setattr(selection, "get_gpu_errors", lambda **_: [None])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(
        CudaLMHead, "compute_float32_logits", lambda head, hidden: hidden.float() @ head.weight.float().T
    )
    with simulate_gpus(monkeypatch, [2**26], use_cuda_graphs=True) as gpus:
        monkeypatch.setattr(
            torch.ops.aten, "_flash_attention_forward", gpus.wrap_kernel(fakes.fake_flash_attention)
        )
        monkeypatch.setattr(varlen_attention, "flex_attention", gpus.wrap_kernel(fakes.fake_flex_attention))
        monkeypatch.setattr(
            varlen_attention,
            "_compile_softcapped_attention",
            lambda: varlen_attention._compute_softcapped_attention,
        )
        yield


@pytest.fixture(scope="module")
def reference_samples():
    """A cache of the samples from a run without one fast path, by the name of that fast path."""
    return {}


def read_fallbacks(output_directory, cell_name="none+greedy"):
    record, _ = read_stored_cells(output_directory)[cell_name]
    return record["fallbacks"]


def raise_error(*arguments, **options):
    raise RuntimeError("injected failure\nwith a second line")


def return_queries(batch, query, kv_cache, parameters):
    return query


def return_nan(batch, query, kv_cache, parameters):
    return query * torch.nan


def capture_empty_graph(capturer):
    fakes.FakeGraphCapturer.end_capture(capturer)
    return lambda: None


def round_logits(head, hidden):
    return head.compute_logits(hidden).float()


# For each fast path, the arguments of `monkeypatch.setattr` that simulate a GPU without it.
DISABLING_PATCHES = {
    "fused_attention": (varlen_attention, "is_supported", lambda model, device: False),
    "cuda_graphs": (cuda_graphs, "MAX_GRAPH_TOKENS", 0),
    "float32_head": (optimized, "_supports_bfloat16", lambda device: False),
}
FAILURES = [
    ("fused_attention", VarlenBatch, "run_flash_attention", raise_error, "RuntimeError: injected failure"),
    ("fused_attention", VarlenBatch, "run_flash_attention", return_queries, "MismatchError"),
    ("fused_attention", VarlenBatch, "run_flash_attention", return_nan, "relative error nan"),
    ("cuda_graphs", SimulatedGraphCapturer, "begin_capture", raise_error, "RuntimeError: injected failure"),
    ("cuda_graphs", SimulatedGraphCapturer, "end_capture", capture_empty_graph, "MismatchError"),
    ("float32_head", CudaLMHead, "compute_float32_logits", raise_error, "RuntimeError: injected failure"),
    ("float32_head", CudaLMHead, "compute_float32_logits", round_logits, "MismatchError"),
]


@pytest.mark.slow
def test_correct_fast_paths_are_used_without_fallback(
    simulated_gpu, tiny_cli, tmp_path, record_calls, caplog
):
    flash_calls = record_calls(VarlenBatch, "run_flash_attention")
    graph_calls = record_calls(SimulatedGraphCapturer, "end_capture")
    portable_head_calls = record_calls(LMHead, "compute_rounding_error")
    tiny_cli(*SETTINGS)
    record, _ = read_stored_cells(tmp_path / "runs")["none+greedy"]
    assert "fallbacks" not in record
    assert not caplog.messages
    assert flash_calls
    assert graph_calls
    assert not portable_head_calls


@pytest.mark.slow
@pytest.mark.parametrize(("fast_path", "target_class", "method_name", "replacement", "reason"), FAILURES)
def test_failed_fast_path_is_logged_once_recorded_and_changes_no_output(
    simulated_gpu,
    reference_samples,
    tiny_cli,
    tmp_path,
    monkeypatch,
    caplog,
    fast_path,
    target_class,
    method_name,
    replacement,
    reason,
):
    if fast_path not in reference_samples:
        with monkeypatch.context() as patch:
            patch.setattr(*DISABLING_PATCHES[fast_path])
            tiny_cli(*SETTINGS, "out=expected")
        _, reference_samples[fast_path] = read_stored_cells(tmp_path / "expected")["none+greedy"]
    monkeypatch.setattr(target_class, method_name, replacement)
    tiny_cli(*SETTINGS)
    (message,) = caplog.messages
    assert fast_path in message
    assert reason in message
    assert "\n" not in message
    record, samples = read_stored_cells(tmp_path / "runs")["none+greedy"]
    assert list(record["fallbacks"]) == [fast_path]
    assert reason in record["fallbacks"][fast_path]
    assert samples == reference_samples[fast_path]


@pytest.mark.slow
def test_fallback_propagates_to_runs_that_resume_or_reuse_rows(
    simulated_gpu, tiny_cli, tmp_path, monkeypatch
):
    append_if_missing = CellWriter.append_if_missing

    def interrupt_second_row(writer, sample):
        if len(writer.missing_keys) == 2:
            raise KeyboardInterrupt
        return append_if_missing(writer, sample)

    with monkeypatch.context() as patch:
        patch.setattr(CudaLMHead, "compute_float32_logits", raise_error)
        patch.setattr(CellWriter, "append_if_missing", interrupt_second_row)
        tiny_cli(*SETTINGS, status=130)
    tiny_cli(*SETTINGS)
    tiny_cli(*SETTINGS, "limit=4")
    tiny_cli(*SETTINGS, "method=early_exit", "method.layer=1")
    records = [json.loads(path.read_text()) for path in (tmp_path / "runs").rglob("run.json")]
    assert {(record["method"], record["n"]): list(record.get("fallbacks", {})) for record in records} == {
        ("none", 3): ["float32_head"],
        ("none", 4): ["float32_head"],
        ("early_exit", 3): [],
    }


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mistral", "gemma2"])
@pytest.mark.parametrize("ignores_window", [False, True])
def test_sliding_window_longer_than_the_prompts_is_checked(
    simulated_gpu, monkeypatch, architecture, ignores_window
):
    compute_attention = VarlenAttention.compute_attention

    def compute_attention_without_window(attention, block, query, parameters):
        return compute_attention(attention, block, query, parameters._replace(sliding_window=None))

    if ignores_window:
        monkeypatch.setattr(VarlenAttention, "compute_attention", compute_attention_without_window)
    model = Model(create_tiny_hf_model(architecture, sliding_window=4096).to("cuda", torch.bfloat16))
    verify_fast_paths(model)
    assert list(model.fallbacks) == (["fused_attention"] if ignores_window else [])
    assert all("MismatchError" in reason for reason in model.fallbacks.values())


@pytest.mark.slow
def test_cuda_graphs_are_checked_with_hooks(simulated_gpu, tiny_cli, tmp_path, monkeypatch):
    capture_block = cuda_graphs.PiecewiseGraphRunner._capture_block

    def fail_with_hooks(graph_runner, index, inputs, sites):
        if sites:
            raise_error()
        return capture_block(graph_runner, index, inputs, sites)

    monkeypatch.setattr(cuda_graphs.PiecewiseGraphRunner, "_capture_block", fail_with_hooks)
    tiny_cli(*SETTINGS, "method=dco")
    assert list(read_fallbacks(tmp_path / "runs", "dco+greedy")) == ["cuda_graphs"]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_checks_pass_and_free_their_kv_caches(simulated_gpu, monkeypatch, architecture):
    live_pools = weakref.WeakSet()
    initialize_pool = KVPool.__init__

    def track_pool(pool, *arguments, **options):
        live_pools.add(pool)
        initialize_pool(pool, *arguments, **options)

    monkeypatch.setattr(KVPool, "__init__", track_pool)
    # The simulated capture is slow, so this limits it to decode steps.
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPH_TOKENS", 16)
    model = Model(create_tiny_hf_model(architecture, num_hidden_layers=2).to("cuda", torch.bfloat16))
    gc.disable()  # reference counting alone must free the pools
    try:
        verify_fast_paths(model)
        assert not model.fallbacks
        assert not live_pools
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [["workers=2"], ["cluster=local", "cluster.shares=2"]])
def test_fallback_in_a_child_process_is_recorded(tiny_cli, tmp_path, monkeypatch, settings):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)  # for cluster jobs
    monkeypatch.syspath_prepend(tmp_path)  # for workers
    result = tiny_cli("limit=4", "device=cpu", *settings)
    assert read_fallbacks(tmp_path / "runs") == {"cuda_graphs": "injected failure"}
    # A worker warns on the shared terminal. A cluster job has a separate log, so the parent process warns.
    expected_warning_count = 1 if "cluster=local" in settings else 0
    assert result.err.count("job ran without cuda_graphs") == expected_warning_count


@pytest.mark.slow
def test_preloaded_model_is_checked(simulated_gpu, tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(VarlenBatch, "run_flash_attention", raise_error)
    hf_model = AutoModelForCausalLM.from_pretrained(tiny_model_directory, dtype=torch.bfloat16).to("cuda")
    cale_bench.evaluate(hf_model, "demo", limit=2, out=tmp_path)
    assert list(read_fallbacks(tmp_path)) == ["fused_attention"]


@pytest.mark.slow
def test_fallback_in_the_amateur_is_recorded(
    simulated_gpu, tiny_cli, tiny_model_directory, tmp_path, monkeypatch
):
    amateur = create_tiny_hf_model("gemma2", vocab_size=TOKENIZER_VOCABULARY_SIZE)
    save_checkpoint_with_tokenizer(amateur, tiny_model_directory, tmp_path / "amateur")
    monkeypatch.setattr(VarlenBatch, "run_flex_attention", raise_error)  # only Gemma 2 uses it
    tiny_cli(*SETTINGS, "decoder=cd_amateur", "decoder.amateur=./amateur")
    assert list(read_fallbacks(tmp_path / "runs", "none+cd_amateur")) == ["fused_attention"]


def test_dry_run_continues_after_a_fast_path_fails(simulated_gpu, tiny_cli, monkeypatch, caplog):
    monkeypatch.setattr(VarlenBatch, "run_flash_attention", raise_error)
    assert "Work left" in tiny_cli(*SETTINGS, "dry_run=true", "batch_tokens=256").out
    assert len(caplog.messages) == 1
