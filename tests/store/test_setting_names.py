"""A user's tuned setting may have the name of a FitRecord field, which shares its JSON object."""

import json
import sys

import pytest

import cale_bench
from cale_bench.config import plugins
from cale_bench.store.schema import FitRecord
from tests.support.run_records import build_run_record

FIELD_NAMES = "ids", "learned", "search", "tested", "folds"
METHOD_SOURCE = """
from dataclasses import dataclass

from cale_bench import Edit, Method, Site


@dataclass(frozen=True, kw_only=True)
class Scale(Method):
    {name}: float

    def edit(self, model):
        return Edit({{(Site.BLOCK_OUTPUT, 1): lambda hidden, state: self.{name} * hidden}})
"""


@pytest.fixture
def config_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # --config-dir extends it
    directory = tmp_path / "components"
    (directory / "method").mkdir(parents=True)
    yield directory
    plugins.unload_modules()


@pytest.mark.slow
@pytest.mark.parametrize("name", FIELD_NAMES)
def test_tuned_setting_is_run_reported_and_loaded(tiny_cli, cli, config_directory, tmp_path, name):
    (config_directory / "scale_method.py").write_text(METHOD_SOURCE.format(name=name))
    (config_directory / "method/scale.yaml").write_text(f"_target_: scale_method.Scale\n{name}: 1.0\n")
    arguments = ["--config-dir", str(config_directory), "method=scale", f"method.{name}=tune:2,3"]
    arguments += ["limit=1", "validation=1"]
    tiny_cli(*arguments)
    assert tiny_cli(*arguments).computed == 0
    assert "chosen from 2 trials on 1 demo validation rows" in cli("report", "runs").out
    (run_directory,) = tmp_path.glob("runs/*/demo/scale*")
    cell = cale_bench.load_cell(run_directory, config_dir=config_directory)
    assert getattr(cell.method, name) in (2, 3)


@pytest.mark.parametrize("value", [2, 0.5, False, "text", None, [0.5, 1.5], [[1, 2]]], ids=repr)
@pytest.mark.parametrize("name", FIELD_NAMES)
def test_setting_round_trips_and_leaves_the_field_unset(name, value):
    content = {name: value, "layer": 1}
    for fit in (
        FitRecord.from_json(content),
        build_run_record(fit=content).fit,
        build_run_record(fit={"folds": [content]}).fit.folds[0],
    ):
        assert getattr(fit, name) is None
        assert json.dumps(fit.to_json()) == json.dumps(content)
