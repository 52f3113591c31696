"""run.json survives a round trip through RunRecord, and an unreadable one is skipped or protected."""

import json
import math
import pickle
import shutil
import subprocess
import sys

import pytest

import cale_bench
from cale_bench.store.run import Run, find_runs
from cale_bench.store.schema import RunRecord
from tests.support.paths import FIXTURES_DIRECTORY

RECORD_PATHS = sorted(FIXTURES_DIRECTORY.rglob("run.json"))
FITTED_CELL = "tiny/demo/cale_a+cd-52b8f58f0a"
OUTPUT_FORMATS = "md", "csv", "latex", "html"


def replace_keys(**overrides):
    return lambda data: json.dumps(json.loads(data) | overrides).encode()


# By name: a function that corrupts the bytes of a run.json, and the expected cause in the message.
CORRUPTIONS = {
    "empty": (lambda data: b"", "Expecting value"),
    "truncated": (lambda data: data[:-3], "is damaged (Expecting"),
    "not_utf8": (lambda data: data.replace(b"demo", b"d\xe9mo"), "can't decode byte 0xe9"),
    "deeply_nested": (lambda data: b"[" * 1_000_000, "is damaged"),
    "list": (lambda data: b"[1, 2]", "is not a stored run"),
    "foreign": (lambda data: b'{"experiment": "sweep"}', "is not a stored run"),
    "foreign_with_text_format": (lambda data: b'{"format": "onnx"}', "is not a stored run"),
    "foreign_with_format_1": (lambda data: b'{"format": 1}', "missing required field `id`"),
    "missing_field": (lambda data: data.replace(b'"dtype"', b'"type"'), "`dtype` - at `$.config.model`"),
    "wrong_type": (replace_keys(n="16"), "Expected `int`, got `str` - at `$.n`"),
    "null_field": (replace_keys(fit=None), "got `null` - at `$.fit`"),
    "newer_format": (replace_keys(format=2, config=[]), "has format 2, and this release reads 1"),
}


def corrupt_record(path, corruption):
    """Return the cause that the message is expected to name."""
    corrupt_bytes, expected_cause = CORRUPTIONS[corruption]
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    return expected_cause


def assert_reported_once(stderr, path, expected_cause):
    (line,) = (line for line in stderr.splitlines() if f"{path.parent.name}/run.json" in line)
    assert expected_cause in line


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def add_unknown_keys(path):
    content = json.loads(path.read_text())
    for section in content, content["config"], content["config"]["model"], content["timings"]:
        section["unknown"] = {"values": [1, None]}
    content["raw_json"] = "the name of a JsonRecord attribute"
    path.write_text(json.dumps(content))
    return content


@pytest.fixture
def store_directory(tmp_path):
    return shutil.copytree(FIXTURES_DIRECTORY / "format_1", tmp_path / "runs")


@pytest.mark.parametrize("path", RECORD_PATHS, ids=lambda path: path.parent.name)
def test_fixture_round_trips_to_identical_text(path, tmp_path):
    record = Run.from_directory(path.parent).record
    Run(tmp_path, pickle.loads(pickle.dumps(record))).save_record()  # cluster jobs receive pickled runs
    assert (tmp_path / "run.json").read_text() == path.read_text()


def test_round_trip_preserves_ints_nan_null_and_key_order(store_directory):
    content = json.loads((store_directory / FITTED_CELL / "run.json").read_text())
    content["config"]["kv_gb"] = 2
    content["fit"]["search"] |= {"score": 50, "kl": [math.nan, math.inf]}
    content |= {"metrics": {"em": math.nan}, "winner": None, "notes": ["path \udce9"]}
    content["fit"] = {"folds": [content["fit"] | {"tested": ["demo-001"]}]}
    content = dict(reversed(content.items()))
    record = RunRecord.from_json(content)
    assert json.dumps(record.to_json()) == json.dumps(content)
    assert record.fit.folds[0].selected_settings == {"layer": 2}


def test_score_preserves_unknown_keys(cli, store_directory):
    path = store_directory / FITTED_CELL / "run.json"
    expected = add_unknown_keys(path)
    cli("score", "runs")
    assert path.read_text() == json.dumps(expected, indent=1) + "\n"


@pytest.mark.slow
def test_rerun_preserves_unknown_keys(tiny_cli, tmp_path):
    tiny_cli("limit=2")
    (path,) = tmp_path.rglob("run.json")
    expected = add_unknown_keys(path)
    expected["config"]["batch_tokens"] = 4096
    assert tiny_cli("limit=2", "batch_tokens=4096").computed == 0
    assert json.loads(path.read_text()) == expected
    assert len(cale_bench.answer(path.parent, [{"question": "Where?"}])) == 1


@pytest.mark.slow
@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("command", ["report", "score"])
def test_command_skips_an_unreadable_run(cli, store_directory, command, corruption):
    path = store_directory / FITTED_CELL / "run.json"
    expected_cause = corrupt_record(path, corruption)
    expected_files = read_files(path.parent)
    result = cli(command, "runs")
    assert_reported_once(result.err, path, expected_cause)
    assert "56.25" in result.out
    assert "18.75" not in result.out
    assert read_files(path.parent) == expected_files


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
@pytest.mark.parametrize("settings", [(), ("table=own",)])
def test_each_format_skips_an_unreadable_run(cli, store_directory, output_format, settings):
    (path,) = store_directory.glob("tiny/demo/cale_a+greedy-*/run.json")
    expected_cause = corrupt_record(path, "truncated")
    result = cli("report", "runs", str(path.parent), f"format={output_format}", *settings)
    assert_reported_once(result.err, path, expected_cause)
    assert "56.25" in result.out


def test_report_fails_if_no_run_is_readable(cli, store_directory):
    corrupt_record(store_directory / FITTED_CELL / "run.json", "list")
    assert "error: no run.json in" in cli("report", f"runs/{FITTED_CELL}", status=2).err


def test_directory_named_run_json_is_skipped(store_directory, capsys):
    (store_directory / "other" / "run.json").mkdir(parents=True)
    assert len(find_runs(store_directory)) == len(list((FIXTURES_DIRECTORY / "format_1").rglob("run.json")))
    assert "other/run.json" in capsys.readouterr().err


@pytest.mark.slow
def test_run_skips_an_unreadable_sibling_run(tiny_cli, tiny_model_directory, tmp_path, capsys):
    tiny_cli("limit=1")
    (path,) = tmp_path.rglob("run.json")
    expected_cause = corrupt_record(path, "truncated")
    expected_files = read_files(path.parent)
    for settings in ["dry_run=true"], [], []:
        assert_reported_once(tiny_cli("limit=2", *settings).err, path, expected_cause)
    frame = cale_bench.evaluate(
        tiny_model_directory, "demo", limit=2, out="runs", settings={"model.dtype": "float32"}
    )
    assert frame["value"].notna().all()
    assert_reported_once(capsys.readouterr().err, path, expected_cause)
    with pytest.raises(cale_bench.BenchError, match="is damaged"):
        cale_bench.load_cell(path.parent)
    assert read_files(path.parent) == expected_files


@pytest.mark.slow
@pytest.mark.parametrize("corruption", ["truncated", "foreign", "wrong_type", "newer_format"])
def test_unreadable_record_of_a_requested_cell_is_not_overwritten(tiny_cli, tmp_path, corruption):
    expected_output = tiny_cli("limit=2").out
    (path,) = tmp_path.rglob("run.json")
    expected_cause = corrupt_record(path, corruption)
    expected_files = read_files(path.parent)
    for settings in ["dry_run=true"], []:
        assert_reported_once(tiny_cli("limit=2", *settings, status=2).err, path, expected_cause)
    assert read_files(path.parent) == expected_files
    path.unlink()
    result = tiny_cli("limit=2")
    assert (result.out, result.computed) == (expected_output, 0)


def test_schema_imports_no_heavy_library():
    code = "import sys, cale_bench.store.schema; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "pandas", "huggingface_hub"}.isdisjoint(module_names)
