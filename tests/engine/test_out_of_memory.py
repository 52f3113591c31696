"""Recovery from out-of-memory errors, which are injected as the exceptions that torch raises."""

import weakref
from itertools import count, product

import pytest
import torch

from cale_bench.engine import engine as engine_module
from cale_bench.engine import sampler
from cale_bench.engine.devices import memory
from cale_bench.engine.engine import Engine
from cale_bench.engine.jobs import Job, Stream
from cale_bench.engine.kv_cache import KVPool
from cale_bench.engine.loading import loader
from cale_bench.engine.model import Model
from cale_bench.methods.ircan import attribution
from cale_bench.models.files import ModelFiles
from cale_bench.utils.errors import BenchError
from tests.engine.test_parity import (
    CAD,
    CALE_A,
    CALE_R,
    DCO,
    GREEDY,
    NO_METHOD,
    PROMPT_PAIRS,
    assert_generation_matches,
    assert_reference_scores,
    get_model_and_reference,
    run_grid,
)
from tests.support.builders import build_component, get_tiny_model, read_stored_cells


def raise_gpu_oom(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def raise_cpu_oom(*_):
    torch.empty(2**60, dtype=torch.uint8)


def inject_oom(monkeypatch, owner, name, predicate, raise_error=raise_gpu_oom):
    """Call `raise_error` after each call of `owner.name` whose arguments satisfy `predicate`.

    Return a list that gets one element per injected error.
    """
    original_function = getattr(owner, name)
    injected_errors = []

    def call_and_raise(*args):
        result = original_function(*args)
        if predicate(*args):
            injected_errors.append(name)
            raise_error()
        return result

    monkeypatch.setattr(owner, name, call_and_raise)
    return injected_errors


@pytest.mark.slow
@pytest.mark.parametrize("raise_oom", [raise_gpu_oom, raise_cpu_oom])
@pytest.mark.parametrize(
    ("owner", "name", "failing_calls"),
    [
        (Model, "run_block", {2, 8, 14}),
        (sampler, "_select_tokens", {1, 9, 25}),
        (KVPool, "allocate_slots", {1, 9, 25}),
    ],
)
def test_results_match_reference_after_oom_during_a_step(monkeypatch, raise_oom, owner, name, failing_calls):
    model, reference = get_model_and_reference("llama3")
    decoders = [CAD, build_component("decoder", "ad").resolve_defaults(model.shape, "squad")]
    cells = list(product([CALE_A, CALE_R, DCO], decoders))
    call_indices = count()
    errors = inject_oom(monkeypatch, owner, name, lambda *_: next(call_indices) in failing_calls, raise_oom)
    assert_generation_matches(
        model, reference, PROMPT_PAIRS[1:], cells, {"kv_bytes": 2**19}, max_new_tokens=4
    )
    assert len(errors) == 3
    call_indices = count()
    assert_reference_scores(model, reference, PROMPT_PAIRS[:2], cells, {})
    assert len(errors) > 3


def test_batch_is_halved_until_it_fits_and_the_old_pool_is_freed_first(monkeypatch, caplog):
    model, reference = get_model_and_reference("llama3")
    errors = inject_oom(monkeypatch, Model, "run_block", lambda self, index, hidden, *_: len(hidden) > 9)
    live_pools = weakref.WeakSet()

    def create_only_pool(shard, *sizes):
        assert all(pool.model is not shard.model for pool in live_pools)
        pool = KVPool(shard, *sizes)
        live_pools.add(pool)
        return pool

    monkeypatch.setattr(engine_module, "KVPool", create_only_pool)
    cells = [(CALE_A, GREEDY)]
    assert_generation_matches(model, reference, PROMPT_PAIRS, cells, {"batch_tokens": 32}, max_new_tokens=3)
    assert len(errors) == 2
    assert caplog.text.count("Out of memory") == 1


@pytest.mark.parametrize("raise_oom", [raise_gpu_oom, raise_cpu_oom])
def test_cache_is_halved_until_it_can_be_allocated(monkeypatch, raise_oom):
    def is_too_large(pool, shard, budget_bytes, reserve_bytes):
        return budget_bytes > 2**17

    inject_oom(monkeypatch, KVPool, "__init__", is_too_large, raise_oom)
    engine = Engine(get_tiny_model("llama3"), kv_bytes=2**20)
    assert engine.pools[engine.model.shards[0]].kv_buffer.nbytes == 2**17


def test_row_that_never_fits_raises_after_earlier_rows_finish(monkeypatch):
    inject_oom(monkeypatch, KVPool, "allocate_slots", lambda pool, slot_count: slot_count > 100)
    short_job, long_job = (
        Job((Stream((5,) * length),), GREEDY.scores, name=f"row {length}") for length in (3, 64)
    )
    # 64 tokens x 4 blocks x 128 bytes.
    with pytest.raises(BenchError, match=r"row 64 alone, which needs 32\.0 kB"):
        list(Engine(get_tiny_model("llama3")).run([[short_job], [long_job]]))
    assert short_job.stop


def test_other_runtime_errors_are_not_retried(monkeypatch):
    def raise_shape_error():
        torch.ones(2) @ torch.ones(3)

    errors = inject_oom(monkeypatch, Model, "run_block", lambda *_: True, raise_shape_error)
    with pytest.raises(RuntimeError, match="size"):
        run_grid(get_tiny_model("llama3"), PROMPT_PAIRS, [(NO_METHOD, GREEDY)])
    assert len(errors) == 1


@pytest.mark.slow
def test_command_stores_the_same_samples_and_neurons_after_oom(tiny_cli, tmp_path, monkeypatch):
    settings = "method=ircan", "method.steps=3", "method.neurons=4", "method.boost=5", "limit=3"
    tiny_cli(*settings, "out=expected")
    call_indices = count()
    # The second call is in the load-time parity check.
    sampler_errors = inject_oom(monkeypatch, sampler, "_select_tokens", lambda *_: next(call_indices) == 1)
    attribution_errors = inject_oom(
        monkeypatch,
        attribution,
        "_compute_answer_probabilities",
        lambda trace, first_block, points, answer_token: len(points) > 1,
    )
    tiny_cli(*settings, "kv_gb=1e9")
    assert sampler_errors
    assert attribution_errors
    expected_record, expected_samples = read_stored_cells(tmp_path / "expected")["ircan+greedy"]
    record, samples = read_stored_cells(tmp_path / "runs")["ircan+greedy"]
    assert record["fit"] == expected_record["fit"]
    assert samples == expected_samples


@pytest.mark.parametrize(("available_kb", "cgroup_free_bytes"), [(100, []), (10**9, [102400])])
def test_weights_larger_than_free_memory_are_not_fetched(
    tiny_cli, tmp_path, monkeypatch, available_kb, cgroup_free_bytes
):
    (tmp_path / "meminfo").write_text(f"MemAvailable:   {available_kb} kB\nSwapFree:   0 kB\n")
    monkeypatch.setattr(memory, "MEMINFO_PATH", tmp_path / "meminfo")
    monkeypatch.setattr(memory, "read_cgroup_free_bytes", lambda: cgroup_free_bytes)
    monkeypatch.delattr(ModelFiles, "fetch_weights")
    # Two 600 x 32 embeddings, 4 blocks of 7,744 parameters and a norm of 32, at 4 bytes per parameter.
    assert "needs 271.1 kB for its weights in float32, and cpu has 100.0 kB" in tiny_cli(status=2).err


def test_oom_during_loading_reports_the_weight_size(tiny_cli, monkeypatch):
    monkeypatch.setattr(loader, "install_optimized_layers", raise_cpu_oom)
    assert "needs 271.1 kB for its weights in float32, and cpu ran out" in tiny_cli(status=2).err
