"""Redaction of credentials, tested with fake credentials and a local mock hub."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from cale_bench import load_cell
from cale_bench.utils.errors import BenchError, summarize_error
from cale_bench.utils.redaction import redact_record, redact_secrets

SECRET = "MadeUpSecret"
TOKEN = f"hf_{SECRET}{'x' * 22}"
RANDOM_BODY = "aBcD" * 8 + "eF"  # the length and the mix of cases of an access token
NAME_OF_TOKEN_LENGTH = "hf_llama3instructfinetunedonsquadv2ab"


@pytest.fixture
def hub_cli(start_http_server, tiny_model_directory, tmp_path):
    """A function that runs the command against a mock hub, and asserts that SECRET is not printed or stored.

    The hub serves `local/tiny`, and answers a request for `local/NNN` with the HTTP status NNN.
    """
    authorization_headers = []

    class HubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_file_headers()

        def do_GET(self):
            self.wfile.write(self.send_file_headers())

        def send_file_headers(self):
            """Send the status and the headers, and return the body."""
            authorization = self.headers["Authorization"]
            authorization_headers.append(authorization)
            repository = self.path.split("/")[2]
            path = tiny_model_directory / Path(self.path).name
            content = path.read_bytes() if repository == "tiny" and path.exists() else b""
            if repository.isdigit():
                self.send_response(int(repository))
            else:
                self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("X-Error-Message", f"{authorization} is not allowed")
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

    hub_url = start_http_server(HubHandler)

    def run_command(*arguments, userinfo="", token=TOKEN):
        environment = {
            "HF_ENDPOINT": hub_url.replace("//", f"//{userinfo}"),
            "HF_TOKEN": token,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "XDG_CACHE_HOME": str(tmp_path),
            "HF_HUB_VERBOSITY": "debug",
            "HF_DEBUG": "1",
        }
        result = subprocess.run(
            [sys.executable, "-m", "cale_bench", *arguments],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        stored_content = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        assert SECRET not in result.stdout + result.stderr and SECRET.encode() not in stored_content
        result.authorization_headers = authorization_headers
        return result

    return run_command


@pytest.mark.slow
def test_run_sends_token_without_printing_or_storing_it(hub_cli, tmp_path):
    result = hub_cli("model=local/tiny", "dataset=demo", "limit=1")
    assert (
        result.returncode == 0
        and f"Bearer {TOKEN}" in result.authorization_headers
        and any(tmp_path.rglob("run.json"))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("userinfo", "token", "expected"),
    [(f"me:{SECRET}@", TOKEN, "http://***@127.0.0.1"), ("", f"a-mirrors-{SECRET}", "Bearer *** is not")],
    ids=["url_userinfo", "echoed_by_hub"],
)
def test_http_error_message_has_no_credentials(hub_cli, userinfo, token, expected):
    result = hub_cli(
        "download", "model=local/401,local/403,local/404,local/tiny", userinfo=userinfo, token=token
    )
    assert (
        result.returncode == 2 and expected in result.stderr and result.stdout == "ready: model local/tiny\n"
    )


@pytest.mark.slow
def test_token_rejected_by_http_client_is_redacted(hub_cli):
    result = hub_cli("download", "model=local/tiny", token=f"{SECRET}\vx")
    assert result.returncode and "Bearer ***" in result.stderr


def test_scorer_failure_is_stored_without_credentials(chat_cli, monkeypatch, tmp_path):
    def raise_http_error(*_):
        raise ValueError(f"401 for http://me:{SECRET}@127.0.0.1/file?token={SECRET}")

    monkeypatch.setattr(
        "cale_bench.metrics.instructions.InstructionFollowingScorer._score_samples", raise_http_error
    )
    result = chat_cli("dataset=ifeval", "dataset.max_new_tokens=1", "limit=1", status=2)
    stored_content = next(tmp_path.rglob("run.json")).read_text()
    assert "401 for" in stored_content and SECRET not in stored_content + result.out + result.err


@pytest.mark.parametrize("key", ["model", "dataset", "data_dir", "out", "--token"])
def test_url_setting_is_rejected_without_printing_credentials(tiny_cli, key):
    result = tiny_cli(f"{key}=http://me:{SECRET}@127.0.0.1/a/b.csv?token={SECRET}", status=2)
    assert SECRET not in result.err


def test_setting_is_stored_without_credentials(chat_cli, tmp_path):
    scorers = "dataset.bertscore_model=null", f"dataset.factkb_model=http://me:{SECRET}@127.0.0.1/a/b"
    result = chat_cli("dataset=xsum", "dataset.max_new_tokens=1", "limit=1", *scorers)
    assert SECRET not in result.out + result.err + next(tmp_path.rglob("run.json")).read_text()


def test_errors_are_redacted_before_truncation_and_in_bench_error():
    assert SECRET not in summarize_error(ValueError(f"http://me:{SECRET * 30}@host"))
    assert str(BenchError(f"{TOKEN} failed")) == "*** failed"


def test_redaction_preserves_other_text_and_json_syntax(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "none")
    text = "none+greedy hf_hub_download factkb@./judge https://host/@name me@host Bearer bonds"
    assert redact_secrets(text) == text
    record = {"a": 'https://u:p@ss@host/?token=t"', "b": "http://host", "c": "d@e"}
    assert json.loads(redact_secrets(json.dumps(record))) == record | {"a": 'https://***@host/?token=***"'}


@pytest.mark.parametrize(
    "text",
    [
        "./ckpt/hf_llama3instructfinetuned",
        "hf_llama3instructfinetuned",
        "hf_llama3instructfinetunedonsquadandtriviaqa",
        "owner/HF_Llama3InstructFinetunedOnSquad-v2",
        "owner/hf_Llama3InstructFinetunedOnSquadV2ab",
        f"there is no config.json in ./ckpt/{NAME_OF_TOKEN_LENGTH}.",
        f"{NAME_OF_TOKEN_LENGTH}/step-100",
        f"{NAME_OF_TOKEN_LENGTH}.jsonl",
        "~nobody-has-this-name/hf_0123456789abcdef0123456789abcdef01234567",
        "data/hf_oauth_questionsandanswersfromlogs.csv",
        "api_org_documentationquestions.csv",
        "sweep/lr=0.1&pad_token=eos/final",
        "runs:/checkpoint@100",
    ],
)
def test_names_that_resemble_credentials_are_kept(text):
    assert redact_secrets(text) == text
    assert redact_record({"model": text}) == {"model": text}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"hf_{RANDOM_BODY}", "***"),
        (f"Invalid token hf_{'a' * 34}.", "Invalid token ***."),
        (f"api_org_{RANDOM_BODY}", "***"),
        (f"hf_oauth_{RANDOM_BODY}", "***"),
        ("hf_oauth_eyJhbGci.eyJzdWIi.c2ln-_x", "***"),
        ("Bearer hf_jwt_eyJhbGci.eyJzdWIi.c2ln expired", "Bearer *** expired"),
        (f"no config.json in ./missing/hf_{RANDOM_BODY}/final", "no config.json in ./missing/***/final"),
        (f"http://127.0.0.1/{TOKEN}/file", "http://127.0.0.1/***/file"),
        (f"https:/{SECRET}@127.0.0.1/file", "https:/***@127.0.0.1/file"),
        (f"s3:/me:{SECRET}@127.0.0.1/file", "s3:/***@127.0.0.1/file"),
        (
            f"GET /a?b=1&access_token={SECRET}&X-Amz-Signature=2&c=3",
            "GET /a?b=1&access_token=***&X-Amz-Signature=***&c=3",
        ),
    ],
)
def test_credentials_are_redacted(text, expected):
    assert redact_secrets(text) == expected


@pytest.mark.parametrize("name", [f"hf_{RANDOM_BODY}", NAME_OF_TOKEN_LENGTH, "which?token=eos.csv"])
def test_existing_path_with_token_format_is_kept(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert redact_secrets(name) != name
    (tmp_path / name).touch()
    assert redact_secrets(name) == name
    assert redact_secrets(f"cannot read {tmp_path / name}") == f"cannot read {tmp_path / name}"


@pytest.mark.parametrize("variable", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
def test_configured_token_is_redacted_inside_path(variable, monkeypatch):
    monkeypatch.setenv(variable, NAME_OF_TOKEN_LENGTH)
    assert redact_secrets(f"./ckpt/{NAME_OF_TOKEN_LENGTH}") == "./ckpt/***"


@pytest.mark.slow
def test_paths_that_resemble_tokens_can_be_scored_and_loaded(cli, tiny_model_directory, tmp_path):
    model = "./ckpt/hf_llama3instructfinetuned"
    dataset = f"{NAME_OF_TOKEN_LENGTH}.csv"
    shutil.copytree(tiny_model_directory, tmp_path / model)
    (tmp_path / dataset).write_text("question,answer\nWhere?,Oslo\n")
    cli(f"model={model}", f"dataset={dataset}", "dataset.max_new_tokens=1", "out=runs")
    assert f"{model} on {dataset}" in cli("score", "runs").out
    (path,) = tmp_path.rglob("run.json")
    assert "***" not in path.read_text()
    assert len(load_cell(path.parent).answer([{"question": "Where?"}])) == 1
