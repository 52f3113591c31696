"""The hub client's timeout variables and download locks, and gated models that the user cannot access."""

import errno
import fcntl
import hashlib
import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from huggingface_hub import constants, file_download
from huggingface_hub.utils import WeakFileLock
from transformers import AutoConfig, AutoModelForCausalLM

from cale_bench.models import hub
from cale_bench.models.placeholders import TOKENIZER_REPOSITORY, read_paper_configs
from cale_bench.runner.dry_run.cost_model import CostEstimator
from tests.support.builders import build_component, create_tiny_hf_model
from tests.support.lock_process import make_failing_flock
from tests.support.mock_hub import start_mock_hub
from tests.support.tiny_checkpoints import save_checkpoint_with_tokenizer

# Each preset's parameter count in billions.
PARAMETER_COUNTS = {
    "llama2-7b": 6.74,
    "llama3.1-8b": 8.03,
    "llama3.2-3b": 3.21,
    "llama3-8b-instruct": 8.03,
    "llama3-70b-instruct": 70.55,
    "mistral-7b": 7.24,
    "gemma2-9b": 9.24,
}
# The HTTP status and the X-Error-Code header.
DENIALS = [(401, "GatedRepo"), (403, "GatedRepo"), (403, None)]


@pytest.fixture
def hub_factory(start_http_server, tiny_chat_model_directory, tmp_path, monkeypatch):
    """A function that starts a mock hub, and returns the environment variables that select it.

    The hub serves the tiny model as each of `public_repositories`, and denies access to all others.
    """

    def start_hub(status=403, error_code=None, public_repositories=(TOKENIZER_REPOSITORY,)):
        mock_hub = start_mock_hub(start_http_server, monkeypatch, tmp_path)
        mock_hub.denial = status, {"X-Error-Code": error_code} if error_code else {}
        files = {path.name: path.read_bytes() for path in tiny_chat_model_directory.iterdir()}
        for repository in public_repositories:
            mock_hub.push_commit(repository, "a" * 40, files)
        return mock_hub.environment

    return start_hub


@pytest.fixture
def constant_pass_time(monkeypatch):
    """Skip the dry run's timing measurement, which would run a block of the real model's size."""
    monkeypatch.setattr(CostEstimator, "measure_seconds_per_pass", lambda estimator: 1.0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("30", 30),
        ("1500000000", 2_073_600),
        ("9" * 400, 2_073_600),
        ("inf", 2_073_600),
        ("0.5", 1),
        (" 1e3 ", 1000),
        *((text, 10) for text in ("", "0", "-1", "nan", "none")),
    ],
)
@pytest.mark.parametrize("variable", hub.TIMEOUT_VARIABLES)
def test_timeout_is_normalized_to_a_valid_integer(monkeypatch, variable, text, expected):
    monkeypatch.setattr(constants, variable, 30)
    monkeypatch.setenv(variable, text)
    hub.limit_hub_timeouts()
    assert (os.environ[variable], getattr(constants, variable)) == (str(expected), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("timeout", "first_import"),
    [("9" * 20, "sys"), ("2.5 minutes", "sys"), ("9" * 20, "huggingface_hub.file_download")],
)
def test_download_succeeds_with_invalid_timeouts(hub_factory, tmp_path, timeout, first_import):
    environment = hub_factory(public_repositories=["local/tiny"]) | dict.fromkeys(
        hub.TIMEOUT_VARIABLES, timeout
    )
    program = f"import {first_import}; from cale_bench.cli.main import main; raise SystemExit(main())"
    process = subprocess.run(
        [sys.executable, "-c", program, "download", "model=local/tiny"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert list((tmp_path / ".cache" / "hub").rglob("model.safetensors"))


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_killed_download_does_not_block_the_next_without_flock(
    hub_factory, cli, tiny_chat_model_directory, tmp_path, monkeypatch, error_number
):
    hub_factory(public_repositories=["local/tiny"])
    etag = hashlib.sha1((tiny_chat_model_directory / "model.safetensors").read_bytes()).hexdigest()
    marker_path = tmp_path / ".cache" / "hub" / ".locks" / "models--local--tiny" / f"{etag}.lock.soft"
    marker_path.parent.mkdir(parents=True)
    marker_path.write_text("4321\nanother-host\n")
    monkeypatch.setattr(fcntl, "flock", make_failing_flock(error_number))
    monkeypatch.setattr(file_download, "WeakFileLock", partial(WeakFileLock, timeout=1))  # instead of hanging
    assert cli("download", "model=local/tiny").out == "ready: model local/tiny\n"


@pytest.mark.parametrize(("status", "error_code"), DENIALS)
def test_access_url_is_reported_once_per_gated_model(hub_factory, cli, status, error_code):
    hub_factory(status, error_code)
    settings = "model=llama3-8b-instruct,llama3-70b-instruct", "model.dtype=float32,bfloat16"
    lines = cli(*settings, "decoder=cd_amateur", "dataset=demo", status=2).err.splitlines()
    assert [line.removeprefix("error: ") for line in lines] == [
        f"cannot download config.json from {repository} (HTTP {status}). Request access at "
        f"https://huggingface.co/{repository}, then run `hf auth login` or set HF_TOKEN."
        for repository in ("meta-llama/Meta-Llama-3-8B-Instruct", "meta-llama/Meta-Llama-3-70B-Instruct")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "models"),
    [
        ("cale1", ["llama2-7b", "llama3.1-8b", "llama3.2-3b"]),
        ("dco1", ["llama3-8b-instruct", "llama3-70b-instruct"]),
    ],
)
def test_dry_run_estimates_the_cost_of_gated_presets(
    hub_factory, constant_pass_time, cli, toy_data, table, models
):
    hub_factory()
    result = cli(f"table={table}", "dry_run=true", f"data_dir={toy_data}", "limit=5")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in result.out.splitlines()]
    test_pass_counts = {row[0]: int(row[6].replace(",", "")) for row in rows if row and row[0] in models}
    assert list(test_pass_counts) == models
    assert min(test_pass_counts.values()) > 0
    assert f"no access to {', '.join(models)}" in result.out
    assert result.err.count("Request access at") == len(models)


def test_dry_run_combines_a_gated_model_with_an_accessible_amateur(
    hub_factory, constant_pass_time, cli, tiny_model_directory, tmp_path
):
    hub_factory()
    amateur = create_tiny_hf_model("llama3", vocab_size=128_256)
    directory = save_checkpoint_with_tokenizer(amateur, tiny_model_directory, tmp_path / "small")
    # The amateur's vocabulary differs from that of the placeholder's tokenizer, as a real one would.
    tokenizer_json = json.loads((directory / "tokenizer.json").read_text())
    vocabulary = tokenizer_json["model"]["vocab"]
    vocabulary["unused"] = len(vocabulary)
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer_json))
    settings = "model=llama3.1-8b", "dataset=demo", "decoder=cd_amateur", "decoder.amateur=./small"
    assert "no access to llama3.1-8b." in cli(*settings, "dry_run=true", "limit=2").out


def test_dry_run_fails_for_a_gated_model_without_a_placeholder(hub_factory, cli):
    hub_factory()
    error = cli("model=owner/gated", "dataset=demo", "dry_run=true", status=2).err
    assert "https://huggingface.co/owner/gated" in error


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "billions"), PARAMETER_COUNTS.items())
def test_paper_config_has_the_published_parameter_count(preset, billions):
    config = AutoConfig.for_model(**read_paper_configs()[build_component("model", preset).path])
    with torch.device("meta"):
        hf_model = AutoModelForCausalLM.from_config(config)
    assert round(hf_model.num_parameters() / 1e9, 2) == billions
