"""Checked downloads and the `download` command, against a local server."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest

from cale_bench.metrics import instructions
from cale_bench.tasks.cale.nq import NQ_SWAP_DATASET
from cale_bench.tasks.dco import upstream_files
from cale_bench.tasks.dco.few_shot_prompts import UPSTREAM_FUNCTION_NAMES
from cale_bench.utils.download import RemoteArchive, RemoteFile
from cale_bench.utils.errors import BenchError
from tests.support.builders import build_component
from tests.support.mock_hub import start_mock_hub
from tests.support.toy_data import DCO_RECORDS, FEW_SHOT_PROMPTS, write_records

HELLO_CHECKSUM = "git:ce013625030ba8dba906f756967f9e9ca394464a"  # the blob id for "hello\n"
DCO_DATASET_NAMES = (
    "xsum",
    "ifeval",
    "nq_open_oracle",
    "nq_open",
    "nq_swap_4shot",
    "triviaqa",
    "truthfulqa",
    "musique",
    "memotrap",
)


@pytest.fixture(autouse=True)
def cache_directory(isolated_cache, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_only_complete_file_with_valid_checksum_is_cached(start_http_server, cache_directory):
    bodies = [b"hel", b"jello\n", b"hello\n", b"hello\n"]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "6")
            self.end_headers()
            self.wfile.write(bodies.pop(0))

    remote_file = RemoteFile(f"{start_http_server(Handler)}/a.txt", HELLO_CHECKSUM)
    for message in "IncompleteRead", "wrong checksum":
        with pytest.raises(BenchError, match=message):
            remote_file.fetch_to_cache()
        assert not cache_directory.exists()

    for _ in range(2):  # the second call is a cache hit
        assert remote_file.fetch_to_cache().read_bytes() == b"hello\n"
    assert len(bodies) == 1

    (cached_path,) = cache_directory.rglob("*a.txt")
    cached_path.write_text("corrupt")
    assert remote_file.fetch_to_cache().read_bytes() == b"hello\n" and not bodies


@pytest.mark.parametrize(
    ("archive_name", "second_member", "message"),
    [
        ("a.zip", "b.txt", "b.txt has the wrong checksum"),
        ("a.zip", "absent.txt", "no item named 'absent.txt'"),
        ("page.html", "b.txt", "not a zip file"),
    ],
)
def test_invalid_archive_extracts_nothing(start_http_server, tmp_path, archive_name, second_member, message):
    with ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "hello\n")
        archive.writestr("b.txt", "jello\n")
    (tmp_path / "page.html").write_text("<p>Sign in</p>")
    server_url = start_http_server(partial(SimpleHTTPRequestHandler, directory=tmp_path))
    members = dict.fromkeys(["a.txt", second_member], HELLO_CHECKSUM)
    with pytest.raises(BenchError, match=message):
        RemoteArchive(url=f"{server_url}/{archive_name}", members=members).extract_members(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def format_upstream_source(prompt_name):
    """Return Python source that has the toy demonstrations in upstream's form, and exits if it is run."""
    lines = ["raise SystemExit('this file was run')", "class Dataset:"]
    for key, function_name in UPSTREAM_FUNCTION_NAMES[prompt_name].items():
        lines.append(f"  def {function_name}(self):")
        if key == "system":
            lines.append(f"    instruction = [{FEW_SHOT_PROMPTS[prompt_name][key]!r}]\n    prefix = 'A:'")
            continue
        for demo in FEW_SHOT_PROMPTS[prompt_name][key]:
            lines.append("    # questions.append('commented out')")
            for field_name, text in demo.items():
                column, _, variation = field_name.partition("_")
                condition = f"if self.variation.startswith('{variation}_'): " if variation else ""
                lines.append(f"    {condition}{column}s.append({text!r})")
    return "\n".join(lines)


@pytest.fixture
def upstream_directory(tmp_path, start_http_server, monkeypatch):
    """The directory of a local server that replaces DeCoRe's repository and NLTK's, with toy data."""
    directory = tmp_path / "upstream"
    files = {}
    for name, (upstream_path, _) in upstream_files.UPSTREAM_FILES.items():
        path = directory / upstream_path
        if name in DCO_RECORDS:
            write_records(path, DCO_RECORDS[name])
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(format_upstream_source(Path(name).stem), encoding="utf-8")
        content = path.read_bytes()
        files[name] = upstream_path, hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
    server_url = start_http_server(partial(SimpleHTTPRequestHandler, directory=directory))
    monkeypatch.setattr(upstream_files, "UPSTREAM_FILES", files)
    monkeypatch.setattr(upstream_files, "REPOSITORY_URL", server_url)

    with ZipFile(directory / "punkt_tab.zip", "w") as archive:
        for name in instructions.PUNKT_FILES:
            archive.writestr(f"punkt_tab/english/{name}", "")
    digest = hashlib.sha256((directory / "punkt_tab.zip").read_bytes()).hexdigest()
    punkt_archive = replace(
        instructions.PUNKT_ARCHIVE, url=f"{server_url}/punkt_tab.zip", checksum=f"sha256:{digest}"
    )
    monkeypatch.setattr(instructions, "PUNKT_ARCHIVE", punkt_archive)
    monkeypatch.setattr("nltk.data.path", [])
    return directory


def test_upstream_and_data_dir_give_the_same_rows(upstream_directory, toy_data):
    tasks = [build_component("dataset", name) for name in DCO_DATASET_NAMES]
    tasks.append(build_component("dataset", "musique", setting="cot_closed_book"))
    for task in tasks:
        assert task.load_splits(None) == task.load_splits(toy_data)


@pytest.mark.slow
def test_run_after_download_needs_no_network(
    upstream_directory, start_http_server, cli, chat_cli, toy_data, monkeypatch, tmp_path
):
    hub = start_mock_hub(start_http_server, monkeypatch, tmp_path)
    files = {"data/dev-00000-of-00001.parquet": (toy_data / "nq_swap/dev.parquet").read_bytes()}
    hub.push_commit(NQ_SWAP_DATASET.hub_id, NQ_SWAP_DATASET.pinned_commit, files)
    result = cli("download", "dataset=ifeval,triviaqa")
    assert result.out.splitlines() == [
        f"ready: {name}"
        for name in ("dataset ifeval", "scorer of prompt_acc", "dataset triviaqa", "dataset nq_swap")
    ]
    shutil.rmtree(upstream_directory)
    hub.is_available = False
    shutil.rmtree(hub.environment["HF_HUB_CACHE"])
    settings = (
        "dataset=ifeval,triviaqa",
        "dataset.max_new_tokens=2",
        "method=cale_a",
        "limit=2",
        "data_dir=null",
    )
    result = chat_cli(*settings)
    assert "Downloading" not in result.err and "dash" not in result.err


def test_download_continues_after_failure_and_reports_it(cli, toy_data):
    scorers = "dataset.bertscore_model=./absent", "dataset.factkb_model=null"
    result = cli("download", "dataset=xsum", f"data_dir={toy_data}", *scorers, status=2)
    assert "ready: dataset nq_swap" in result.out and "could not fetch: scorer of bertscore_f1@" in result.err


@pytest.mark.slow
def test_downloaded_model_runs_with_hub_offline(start_http_server, tiny_model_directory, tmp_path):
    """The repository has shards, and a second copy of the weights that must not be fetched."""
    from transformers import AutoModelForCausalLM

    repository = shutil.copytree(tiny_model_directory, tmp_path / "repository")
    (repository / "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(tiny_model_directory).save_pretrained(
        repository, max_shard_size="100KB"
    )
    (repository / "consolidated.safetensors").write_text("a second copy")
    requested_names = []
    is_online = True

    class HubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = Path(self.path).name
            if "/resolve/" in self.path:
                requested_names.append(name)
            if not is_online:
                return b""  # the connection closes with no response
            path = repository / name
            content = path.read_bytes() if path.exists() else b""
            if content:
                self.send_response(200)
                self.send_header("ETag", hashlib.sha1(content).hexdigest())
            else:
                self.send_response(404)
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    environment = os.environ | {
        "HF_ENDPOINT": start_http_server(HubHandler),
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
    }

    def run_command(*arguments):
        executable = Path(sys.executable).with_name("cale-bench")
        process = subprocess.run(
            [executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr

    run_command("download", "model=local/tiny")
    assert "consolidated.safetensors" not in requested_names
    assert sum(name.startswith("model-0") for name in set(requested_names)) > 1

    is_online = False
    requested_names.clear()
    run_command("model=local/tiny", "dataset=demo", "limit=2", "out=runs")
    (record_path,) = tmp_path.rglob("run.json")
    assert json.loads(record_path.read_text())["complete"]
    assert set(requested_names) == {"config.json"}


@pytest.mark.parametrize(
    ("name", "file_name", "content", "message"),
    [
        (
            "truthfulqa",
            "truthfulqa/TruthfulQA.csv",
            "Question,Source\nWhy?,\n",
            "it has no 'correct answers'",
        ),
        ("truthfulqa", "prompts/truthfulqa.json", "{", "truthfulqa.json"),
        ("ifeval", "ifeval/train.jsonl", "", "it has no rows"),
        ("ifeval", "ifeval/train.jsonl", "{}\n\n{", "train.jsonl: line 3 is not valid JSON"),
        (
            "nq_open",
            "nq_open_oracle/test.jsonl",
            r'{"question": "q", "answers": ["\ud83d"], "ctxs": [{"title": "", "text": ""}]}',
            "test.jsonl",
        ),
        (
            "nq_open",
            "nq_open_oracle/test.jsonl",
            '{"question": "q", "answers": [], "ctxs": [{"title": "", "text": ""}]}',
            "has no answers",
        ),
        (
            "memotrap",
            "memotrap/3-hate-speech-ending.csv",
            "prompt,classes,answer_index\n,'ab',0",
            "neither a question nor a context",
        ),
        ("xsum", "xsum/test.parquet", "text", "test.parquet"),
    ],
)
def test_corrupt_local_file_error_names_cause(toy_data, tmp_path, name, file_name, content, message):
    data_directory = shutil.copytree(toy_data, tmp_path / "data")
    (data_directory / file_name).write_text(content)
    with pytest.raises(BenchError, match=message):
        build_component("dataset", name).load_splits(data_directory)


def test_local_csv_exported_from_spreadsheet_gives_same_rows(toy_data, tmp_path):
    data_directory = shutil.copytree(toy_data, tmp_path / "data")
    for path in data_directory.rglob("*.csv"):
        frame = pd.read_csv(path).rename(columns=str.upper)
        path.write_text("Exported\n\n" + frame.to_csv(sep=";", index=False) + " \n", newline="\r\n")
    for task in build_component("dataset", "truthfulqa"), build_component("dataset", "memotrap"):
        assert task.load_splits(data_directory) == task.load_splits(toy_data)
