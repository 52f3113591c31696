"""Tests that the benchmarks' peers do the same work as the engine, and that gpu_check.py detects errors."""

import os
import re
import subprocess
import sys
from math import inf

import gpu_check
import pytest
import torch
from speed import command_check, parity, peers, real_commands, real_workloads, synthetic_workloads
from speed.cells import UNMODIFIED_CELL, create_grid_cells, create_layer_search_cells
from speed.hf_loops import (
    generate_with_continuous_batching,
    generate_with_hooks,
    generate_with_kv_cache,
    score_choices,
)
from speed.random_models import TINY_CONFIG, create_random_model
from speed.synthetic_requests import create_length_stop_condition
from speed.timing import EngineMeasurement
from speed.token_requests import Request, compute_engine_outputs

from cale_bench.engine.engine import Engine
from cale_bench.store.run import Run
from tests.support.builders import DEPTH, create_prompt_pairs, create_tiny_hf_model, get_tiny_model
from tests.support.paths import REPOSITORY_ROOT
from tests.support.run_records import build_run_record

MISSING_ON_GPU_IMAGES = ("hydra", "omegaconf", "orjson", "lm_eval", "flash_attn", "datasets", "pyarrow")
CPU_ARGUMENTS = ["--device", "cpu", "--models", "tiny", "--scale", "0.005"]


def create_variable_length_requests():
    """Return requests that end at different steps: by `max_new_tokens`, a stop condition or an EOS token."""
    return [
        Request(
            prompt,
            max_new_tokens=3 + index,
            no_context_prompt=no_context_prompt,
            eos_ids=frozenset(range(10, 20)),
            stop_condition=create_length_stop_condition(7 - index),
        )
        for index, (prompt, no_context_prompt) in enumerate(create_prompt_pairs())
    ]


def assert_loop_matches_engine(architecture, loop, requests, cells):
    model = get_tiny_model(architecture)
    hf_model = create_tiny_hf_model(architecture)
    engine_outputs = compute_engine_outputs(Engine(model), model, requests, cells)
    for cell in cells:
        assert loop(hf_model, requests, cell) == [engine_outputs[request, cell] for request in requests], cell


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama3", "gemma2", "gpt2"])
@pytest.mark.parametrize(
    ("loop", "create_cells"),
    [(generate_with_kv_cache, create_grid_cells), (generate_with_hooks, create_layer_search_cells)],
)
def test_generation_loop_matches_engine(architecture, loop, create_cells):
    assert_loop_matches_engine(architecture, loop, create_variable_length_requests(), create_cells(DEPTH))


def test_continuous_batching_matches_engine():
    def generate_tokens(hf_model, batch, cell):
        hf_model.set_attn_implementation("sdpa")
        return generate_with_continuous_batching(hf_model, batch, batch_size=2)

    assert_loop_matches_engine(
        "llama3", generate_tokens, create_variable_length_requests(), [UNMODIFIED_CELL]
    )


def test_choice_scoring_matches_engine():
    choices = ((7, 8, 9), (7, 30, 4), (40, 41), (50, 3))
    requests = [Request(prompt, choices=choices) for prompt, _ in create_prompt_pairs()]
    assert_loop_matches_engine("llama3", score_choices, requests, [UNMODIFIED_CELL])


@pytest.mark.parametrize(
    ("budget_seconds", "expected_note"), [(inf, ""), (1, " (extrapolated from 2 of 8 outputs)")]
)
def test_peer_uses_fastest_batch_size_and_reports_extrapolation(
    monkeypatch, capsys, budget_seconds, expected_note
):
    seconds_per_row = {1: 3, 2: 2, 4: 5}  # by batch size

    def fake_time_call(run_batch):
        _, _, batch_size = run_batch.args
        return run_batch(), batch_size * seconds_per_row[batch_size]

    monkeypatch.setattr(peers, "time_call", fake_time_call)
    requests = [Request((index,) * 5) for index in range(8)]
    outputs = {(request, UNMODIFIED_CELL): request.prompt for request in requests}
    measurement = EngineMeasurement(requests, [UNMODIFIED_CELL], outputs, seconds=4)
    peer = peers.Peer("echo", lambda batch, *_: [request.prompt for request in batch], batch_sizes=[1, 2, 4])
    peers.compare_with_peer(peer, measurement, budget_seconds=budget_seconds)
    expected = f"echo, batch 2: 16.00 s{expected_note} = 4.00x cale-bench's time; 100.0% identical"
    assert expected in capsys.readouterr().out


@pytest.mark.slow
def test_gpu_check_runs_with_only_torch_and_transformers():
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({MISSING_ON_GPU_IMAGES})); "
        f"import gpu_check; gpu_check.main({CPU_ARGUMENTS})"
    )
    environment = os.environ | {
        "PYTHONPATH": f"{REPOSITORY_ROOT}{os.pathsep}{REPOSITORY_ROOT / 'scripts'}",
        "HF_HUB_OFFLINE": "1",
    }
    process = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert all(f"tiny: {name}\n" in process.stdout for name in ("parity", *synthetic_workloads.WORKLOADS))


@pytest.mark.slow
def test_gpu_check_runs_commands_and_times_each_phase(monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    gpu_check.main([*CPU_ARGUMENTS, "--workloads", "commands"])
    pattern = r"cale-bench (\S+).*\n +(\d+) cells in (\S+) s: load (\S+) s, fit (\S+) s, test (\S+) s"
    results = re.findall(pattern, capsys.readouterr().out)
    assert [result[:2] for result in results] == [
        ("model=llama3.1-8b", "2"),
        ("table=cale1", "60"),
        ("table=dco1", "43"),
    ]
    for result in results:
        total_seconds, *phase_seconds = map(float, result[2:])
        assert phase_seconds[0] > 0 and sum(phase_seconds) < total_seconds


@pytest.mark.parametrize(
    ("exit_status", "record_overrides", "message"),
    [
        (2, {}, "exit status 2"),
        (0, {"complete": False}, "incomplete"),
        (0, {"fallbacks": {"cuda_graphs": "injected"}}, "cuda_graphs"),
    ],
)
def test_command_check_rejects_failure_incomplete_run_and_fallback(
    monkeypatch, tmp_path, exit_status, record_overrides, message
):
    timings = {f"grid_{phase}_seconds": 1.0 for phase in command_check.PHASES}
    record = build_run_record(**{"complete": True, "timings": timings} | record_overrides)
    Run(tmp_path / "runs", record).save_record()
    monkeypatch.setattr(
        subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], exit_status, "", "")
    )
    with pytest.raises(command_check.CommandError, match=message):
        command_check.run_command([], tmp_path, "runs")


def override_engine_config(monkeypatch, config_overrides):
    """Apply `config_overrides` to the engine's model, but not to the reference's."""

    def create_mismatched_model(config, *arguments):
        return create_random_model(config | config_overrides, *arguments)

    monkeypatch.setattr(parity, "create_random_model", create_mismatched_model)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("config_overrides", [{"attn_logit_softcapping": None}, {"sliding_window": 4096}])
def test_parity_check_detects_missing_softcap_or_sliding_window(monkeypatch, config_overrides, dtype):
    override_engine_config(monkeypatch, config_overrides)
    config = TINY_CONFIG | {"attn_logit_softcapping": parity.LOW_SOFTCAP}
    assert not parity.matches_reference(
        config, "cpu", dtype, row_count=1, sliding_window=config["sliding_window"]
    )


@pytest.mark.slow
def test_gpu_check_runs_workloads_after_parity_failure(monkeypatch, capsys):
    override_engine_config(monkeypatch, {"query_pre_attn_scalar": 4})
    monkeypatch.setattr(parity, "NEW_TOKEN_COUNT", 1)
    with pytest.raises(SystemExit, match=r"failed: tiny: parity$"):
        gpu_check.main([*CPU_ARGUMENTS, "--workloads", "parity", "dco"])
    assert "time over greedy" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("workload", real_workloads.WORKLOADS)
def test_real_workload_runs_and_peers_match_engine(
    workload, tiny_chat_model_directory, toy_data, capsys, monkeypatch
):
    monkeypatch.setattr(real_commands, "REPEAT_COUNT", 1)
    if workload in ("nq_swap", "triviaqa", "truthfulqa", "ifeval", "xsum"):
        pytest.importorskip("lm_eval")
    overrides = {
        "model": str(tiny_chat_model_directory),
        "model.dtype": "float32",
        "data_dir": str(toy_data),
        "limit": "3",
    }
    if workload in ("ifeval", "xsum"):
        overrides["dataset.max_new_tokens"] = "6"
    real_workloads.WORKLOADS[workload](real_workloads.WorkloadOptions(overrides, batch_sizes=[2]))
    output = capsys.readouterr().out
    expected_texts = {"dco": "time per token", "rerun": "no weights were loaded", "config": "1,008 cells"}
    assert expected_texts.get(workload, "identical") in output, output
    assert output.count("identical") == output.count(" 100.0% identical"), output
