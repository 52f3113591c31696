"""Error messages for GPUs that NVML lists but that the installed torch build cannot use."""

from types import SimpleNamespace

import pytest
import torch

import cale_bench
from cale_bench.engine.devices import selection
from cale_bench.models.files import ModelFiles
from cale_bench.utils.errors import BenchError

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_ARCHITECTURES = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CAPABILITIES = {
    "V100": (7, 0),
    "T4": (7, 5),
    "L40S": (8, 9),
    "H100": (9, 0),
    "B200": (10, 0),
    "Next": (13, 0),
}
CUDA_12_COMMAND = "pip install torch==2.16.0+cu126 --index-url https://download.pytorch.org/whl/cu126"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """The mutable driver and GPU state of a simulated machine with PyPI's torch build."""
    state = SimpleNamespace(
        driver_version=13000, gpu_names=["H100"], architectures=CUDA_13_ARCHITECTURES, init_error=None
    )

    def initialize_cuda():
        if state.init_error:
            raise RuntimeError(state.init_error)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(selection, "version", lambda name: "2.16.0")
    monkeypatch.setattr(selection, "_read_driver_version", lambda: state.driver_version)
    monkeypatch.setattr(selection, "AMD_DEVICE_FILE", tmp_path / "absent")
    monkeypatch.setattr(torch, "__version__", "2.16.0+cu132")
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "init", initialize_cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(state.gpu_names))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: state.architectures)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: state.gpu_names[index])
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda index: CAPABILITIES[state.gpu_names[index]]
    )
    return state


@pytest.fixture
def no_downloads(monkeypatch):
    """Make any attempt to locate a model's files raise AttributeError."""
    monkeypatch.delattr(ModelFiles, "from_path")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "model=llama3.1-8b method=cale_a dataset=nq_swap",
        "model=llama3.1-8b dataset=nq_swap model.dtype=bfloat16 device=cuda",
        "table=cale1",
        "figure=cale_fig2 model=gpt2",
        "ask model=gpt2 context=a question=b",
    ],
)
def test_outdated_driver_is_reported_before_any_download(machine, no_downloads, cli, command):
    machine.driver_version = 12040
    machine.init_error = "The NVIDIA driver on your system is too old"
    cause, fix = cli(*command.split(), status=2).err.splitlines()
    assert cause == "error: the NVIDIA driver supports CUDA 12.4, but torch 2.16.0+cu132 needs CUDA 13."
    assert "release 580" in fix
    assert CUDA_12_COMMAND in fix
    assert "device=cpu" in fix


def test_unsupported_gpu_is_reported_before_any_download(machine, no_downloads):
    machine.gpu_names = ["V100"]
    with pytest.raises(BenchError, match=r"GPU 0 \(V100\) has compute capability 7\.0") as error_info:
        cale_bench.evaluate("llama3.1-8b", "nq_swap")
    assert CUDA_12_COMMAND in str(error_info.value)


@pytest.mark.parametrize(
    ("driver_version", "expected"),
    [(11080, "supports CUDA 11.8"), (13000, "cannot initialise the GPU: Error 802")],
)
def test_cuda_12_build_is_suggested_only_for_a_cuda_12_driver(machine, driver_version, expected):
    machine.driver_version = driver_version
    machine.init_error = "Error 802: system not yet initialized"
    with pytest.raises(BenchError, match=expected) as error_info:
        selection.resolve_device("auto")
    assert "cu126" not in str(error_info.value)


@pytest.mark.parametrize(
    ("architectures", "unsupported"),
    [(CUDA_13_ARCHITECTURES, ["V100"]), (CUDA_12_ARCHITECTURES, ["B200", "Next"])],
)
def test_gpu_support_depends_on_the_compiled_architectures(machine, architectures, unsupported):
    machine.gpu_names = list(CAPABILITIES)
    machine.architectures = architectures
    gpu_errors = selection.get_gpu_errors()
    assert [name for name, error in zip(CAPABILITIES, gpu_errors, strict=True) if error] == unsupported


def test_only_the_selected_gpus_are_validated(machine, no_downloads, cli):
    machine.gpu_names = ["H100", "V100"]
    assert [selection.resolve_device(device) for device in ("auto", "cuda:0")] == ["cuda", "cuda:0"]
    for setting in ("device=cuda:1", "model.gpus=2", "workers=all"):
        assert "GPU 1 (V100)" in cli("model=gpt2", "dataset=demo", setting, status=2).err


@pytest.mark.slow
def test_cpu_run_ignores_an_unsupported_gpu(machine, tiny_cli):
    machine.gpu_names = ["V100"]
    assert tiny_cli("device=cpu", "limit=2").computed == 2


def test_cuda_initialises_only_with_a_driver_and_once_per_configuration(machine, monkeypatch, record_calls):
    init_calls = record_calls(torch.cuda, "init")
    machine.driver_version = None
    machine.gpu_names = ["H100", "H100"]
    assert selection.resolve_device("auto") == "cpu"
    assert not init_calls
    machine.driver_version = 13000
    assert [selection.resolve_device(device) for device in ("auto", "cuda:1")] == ["cuda", "cuda:1"]
    assert len(init_calls) == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    machine.gpu_names = ["H100"]
    with pytest.raises(BenchError, match="sees 1 GPUs"):
        selection.resolve_device("cuda:1")
    machine.driver_version = 12040
    machine.init_error = "too old"
    with pytest.raises(BenchError, match="supports CUDA 12"):
        selection.resolve_device("auto")


def test_failed_initialisation_is_not_cached(machine):
    machine.init_error = "busy"
    with pytest.raises(BenchError, match="busy"):
        selection.resolve_device("auto")
    machine.init_error = None
    assert selection.resolve_device("auto") == "cuda"


def test_driver_failure_after_a_cached_check_is_reported_before_weights_are_fetched(
    machine, tiny_cli, monkeypatch
):
    assert selection.resolve_device("auto") == "cuda"
    machine.init_error = "CUDA unknown error"
    monkeypatch.delattr(ModelFiles, "fetch_weights")
    assert "cannot initialise the GPU: CUDA unknown error" in tiny_cli(status=2).err
