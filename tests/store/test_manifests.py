"""`report` names an unreadable table or figure manifest once on stderr, and reports everything else."""

import json
import shutil

import pytest

from tests.support.paths import FIXTURES_DIRECTORY

FIGURE_MANIFEST = {
    "created": "2000-01-01T00:00:00+00:00",
    "models": [
        {"name": "a", "path": "a", "requested_revision": None, "revision": "0", "working_directory": None}
    ],
}


def replace_keys(**overrides):
    return lambda text: json.dumps(json.loads(text) | overrides)


# By name: a function that corrupts the text of a manifest, and the expected cause in the warning.
TABLE_CORRUPTIONS = {
    "empty": (lambda text: "", "is damaged (Expecting value"),
    "truncated": (lambda text: text[:-3], "is damaged"),
    "list": (lambda text: "[1, 2]", "is not a table manifest"),
    "foreign": (lambda text: '{"places": ["Oslo"]}', "is not a table manifest"),
    "missing_field": (lambda text: text.replace('"metric"', '"name"'), "`metric` - at `$.places[0]`"),
    "wrong_type": (replace_keys(runs=None), "got `null` - at `$.runs`"),
    "newer_format": (replace_keys(format=2), "has format 2, and this release reads 1"),
}
FIGURE_CORRUPTIONS = {
    "truncated": (lambda text: text[:-3], "is damaged"),
    "list": (lambda text: "[1, 2]", "Expected `object`, got `array`"),
    "foreign": (lambda text: '{"dpi": 200}', "missing required field `created`"),
    "missing_field": (lambda text: text.replace('"path"', '"url"'), "`path` - at `$.models[0]`"),
    "wrong_type": (replace_keys(created=1), "got `int` - at `$.created`"),
}


@pytest.fixture
def table_path(tmp_path):
    """The path of the table manifest in a copy of the format 1 store."""
    store_directory = shutil.copytree(FIXTURES_DIRECTORY / "format_1", tmp_path / "runs")
    (path,) = store_directory.glob("tables/*.json")
    return path


@pytest.fixture
def figure_path(table_path):
    """The path of the manifest of a figure in the same store."""
    path = table_path.parent.with_name("figures") / "layers.json"
    path.parent.mkdir()
    path.write_text(json.dumps(FIGURE_MANIFEST))
    path.with_suffix(".png").write_bytes(b"")
    path.with_suffix(".txt").write_text("Scores by layer.")
    return path


def assert_warned_once(stderr, path, expected_cause):
    (line,) = stderr.splitlines()
    assert line.startswith("warning: skipped a")
    assert path.name in line
    assert expected_cause in line


def test_valid_manifests_cause_no_warning(cli, figure_path):
    assert cli("report", "runs", "format=html").err == ""


@pytest.mark.slow
@pytest.mark.parametrize("corruption", TABLE_CORRUPTIONS)
@pytest.mark.parametrize("setting", ["format=html", "table=own"])
def test_unreadable_table_manifest_is_skipped(cli, table_path, setting, corruption):
    expected_output = cli("report", "runs", setting).out
    corrupt_text, expected_cause = TABLE_CORRUPTIONS[corruption]
    corrupted_text = corrupt_text(table_path.read_text())
    path = table_path.with_name("corrupted.json")
    path.write_text(corrupted_text)
    result = cli("report", "runs", setting)
    assert_warned_once(result.err, path, expected_cause)
    assert result.out == expected_output
    assert path.read_text() == corrupted_text


def test_requested_table_with_unreadable_manifest_is_an_error(cli, table_path):
    table_path.write_text("{")
    warning, error = cli("report", "runs", "table=own", status=2).err.splitlines()
    assert_warned_once(warning, table_path, "is damaged")
    assert "cale-bench table=own" in error


@pytest.mark.parametrize("corruption", FIGURE_CORRUPTIONS)
def test_figure_with_unreadable_manifest_is_still_shown(cli, figure_path, corruption):
    corrupt_text, expected_cause = FIGURE_CORRUPTIONS[corruption]
    figure_path.write_text(corrupt_text(figure_path.read_text()))
    result = cli("report", "runs", "format=html")
    assert_warned_once(result.err, figure_path, expected_cause)
    assert "<figcaption>Scores by layer.</figcaption>" in result.out


@pytest.mark.parametrize("path_fixture", ["table_path", "figure_path"])
def test_manifest_that_is_found_twice_is_named_once(cli, request, tmp_path, path_fixture):
    path = request.getfixturevalue(path_fixture)
    path.unlink()
    path.mkdir()  # reading it raises an OSError
    result = cli("report", "runs", str(tmp_path / "runs"), "format=html")
    assert_warned_once(result.err, path, "Is a directory")
