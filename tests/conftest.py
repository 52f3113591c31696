"""Fixtures that all tests share: tiny models, toy data and ways to run the command."""

import gc
import os
import threading
from contextlib import ExitStack
from functools import partial
from http.server import ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from cale_bench.cli.main import main
from cale_bench.engine.loading import parity_check
from cale_bench.runner import inference
from tests.support.installed_command import InstalledCommand
from tests.support.tiny_checkpoints import save_base_checkpoint, save_chat_checkpoint
from tests.support.toy_data import write_toy_data

DATA_DIRECTORY = os.environ.get("CALE_BENCH_DATA")


@pytest.fixture(scope="session", autouse=True)
def hide_data_variable():
    """Unset CALE_BENCH_DATA, so that only the tests that request `data_dir` read real data.

    If it were unset on import, the workers of pytest-xdist would not inherit it.
    """
    os.environ.pop("CALE_BENCH_DATA", None)


@pytest.fixture(scope="session", autouse=True)
def frozen_heap():
    """Exclude the objects that imports created from garbage collection.

    A command calls `gc.collect` when it unloads a model, which would otherwise scan all of torch and
    transformers each time.
    """
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()  # or else extension modules report leaked objects at exit


@pytest.fixture(scope="session")
def data_dir():
    if not DATA_DIRECTORY:
        pytest.skip("set CALE_BENCH_DATA to run the tests on real data")
    return Path(DATA_DIRECTORY).resolve()


@pytest.fixture(autouse=True)
def isolated_cache(monkeypatch, tmp_path_factory):
    """Redirect cale-bench's cache to a temporary directory."""
    from huggingface_hub.constants import HF_HOME

    # The default of HF_HOME follows XDG_CACHE_HOME, and the downloaded models must stay reachable.
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    return save_base_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_chat_model_directory(tiny_model_directory, tmp_path_factory):
    return save_chat_checkpoint(tiny_model_directory, tmp_path_factory.mktemp("chat") / "tiny-chat")


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    return write_toy_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def chat_cli(cli, tiny_chat_model_directory, toy_data):
    """`cli` with the tiny chat model and the toy data."""
    defaults = f"model={tiny_chat_model_directory}", "model.dtype=float32", f"data_dir={toy_data}", "out=runs"
    return partial(cli, *defaults)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """A function that runs the command in this process, in an empty directory, and checks its exit `status`.

    The result has `out` and `err`, the number of models that were loaded (`loads`), and the number of jobs
    that the engine finished (`computed`).
    """
    monkeypatch.chdir(tmp_path)
    counts = SimpleNamespace(loads=0, computed=0)
    original_load_model = inference.load_model
    original_run = inference.Engine.run

    def load_and_count(*arguments):
        model_and_tokenizer = original_load_model(*arguments)
        counts.loads += 1
        counts.computed -= len(parity_check.SAMPLE_TEXTS)  # the jobs of the load-time parity check
        return model_and_tokenizer

    def run_and_count(self, rows):
        for job in original_run(self, rows):
            counts.computed += 1
            yield job

    monkeypatch.setattr(inference, "load_model", load_and_count)
    monkeypatch.setattr(inference.Engine, "run", run_and_count)

    def run_command(*arguments, status=0):
        counts.loads = counts.computed = 0
        capsys.readouterr()
        exit_status = main(list(arguments))
        out, err = capsys.readouterr()
        assert exit_status == status, err
        return SimpleNamespace(out=out, err=err, **vars(counts))

    return run_command


@pytest.fixture
def tiny_cli(cli, tiny_model_directory):
    """`cli` with the tiny base model and the demo dataset."""
    defaults = f"model={tiny_model_directory}", "model.dtype=float32", "dataset=demo", "out=runs"
    return partial(cli, *defaults)


@pytest.fixture
def record_calls(monkeypatch):
    """A function that wraps `owner.name`, and returns a list of the positional arguments of each call."""

    def start_recording(owner, name):
        calls = []
        original = getattr(owner, name)

        def record_call(*arguments, **keyword_arguments):
            calls.append(arguments)
            return original(*arguments, **keyword_arguments)

        monkeypatch.setattr(owner, name, record_call)
        return calls

    return start_recording


@pytest.fixture
def start_http_server():
    """A function that starts a local HTTP server with a request handler class, and returns its URL."""
    with ExitStack() as servers:

        def start_server(handler):
            server = servers.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=server.serve_forever, daemon=True).start()
            servers.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        yield start_server


@pytest.fixture
def command(tmp_path):
    """The installed command, run in an empty directory."""
    return InstalledCommand(tmp_path)
