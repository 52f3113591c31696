"""Programs and config files that a user wrote from the docs of release 0.1.0 must keep working."""

import json
import sys
from pathlib import Path

import pytest

from cale_bench.config import plugins
from tests.support.paths import FIXTURES_DIRECTORY

RELEASE_DIRECTORY = FIXTURES_DIRECTORY / "release_0_1_0"
FIGURE_NAMES = [*(f"cale_fig{number}" for number in range(2, 7)), "dco_heads", "tradeoff"]


@pytest.fixture(autouse=True)
def isolate_user_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # --config-dir extends it
    yield
    plugins.unload_modules()


def read_samples_without_keys(cell_name):
    (path,) = Path("runs").glob(f"*/*/{cell_name}-*/samples.jsonl")
    return [json.loads(line) | {"key": None} for line in path.read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "half", "divergence"), [("demo", "low", "reversed"), ("truthfulqa", "high", "jsd")]
)
def test_copy_of_dola_gives_the_built_in_samples(chat_cli, dataset, half, divergence):
    settings = f"dataset={dataset}", f"decoder.half={half}", f"decoder.divergence={divergence}", "limit=4"
    for decoder in "dola_low", "copied_dola":
        chat_cli("--config-dir", str(RELEASE_DIRECTORY), f"decoder={decoder}", *settings)
    built_in_samples = read_samples_without_keys("none+dola_low")
    assert len(built_in_samples) == 4
    assert read_samples_without_keys("none+copied_dola") == built_in_samples


@pytest.mark.slow
@pytest.mark.parametrize("name", FIGURE_NAMES)
def test_target_of_a_copied_figure_file_is_instantiated(cli, name):
    result = cli("--config-dir", str(RELEASE_DIRECTORY), f"figure=release_{name}", "--cfg", "job")
    assert "dataset" in result.out
