"""Experiments, primary configs and defaults lists."""

import re
import shlex
import shutil
from dataclasses import MISSING
from itertools import product

import pytest
import yaml
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

import cale_bench
from cale_bench.config import registry, yaml_source
from cale_bench.config.cells import CellResolver
from cale_bench.config.composer import ROOT_ANNOTATIONS, Composer
from cale_bench.config.overrides import flatten_node
from cale_bench.config.registry import BUILT_IN_DIRECTORY, CELL_GROUPS, COMPONENT_GROUPS, SearchPath
from cale_bench.core.fitted_fields import list_setting_fields
from tests.support.builders import read_stored_cells
from tests.support.installed_command import write_files

BASE_ARGUMENTS = "model=gpt2", "dataset=demo"
GLOBAL_HEADER = "# @package _global_\n"
QUICK_EXPERIMENT = f"""{GLOBAL_HEADER}
defaults:
  - override /model: gpt2
  - override /dataset: demo
  - override /method: cale_a
limit: 8
validation: ${{limit}}
method:
  alpha: 3
"""
# These use each feature of a defaults list, and names that affect other groups.
DEFAULTS_LIST_FILES = {
    "method/self_first.yaml": "defaults: [_self_, cale_a]\nalpha: 9\n",
    "method/two_parents.yaml": "defaults: [cale_a, /shared/last@_here_, {optional x: absent}]\nalpha: 9\n",
    "method/family/nested.yaml": "defaults: [/method/cale_a@_here_, _self_]\nlayer: ${seed}\n",
    "method/with_dataset.yaml": "defaults: [cale_a, _self_, {override /dataset@_global_.dataset: nq}]\n",
    "method/with_limit.yaml": f"{GLOBAL_HEADER}defaults: [cale_a@method, _self_]\n"
    "limit: 3\nmethod: {alpha: 2}\n",
    "shared/last.yaml": "positions: last\n",
    "sizes/small.yaml": "test: 5\n",
    "sizes/large.yaml": "test: 50\n",
    "pair/squad_gpt2-large.yaml": f"{GLOBAL_HEADER}dataset: {{shots: 2}}\nseed: 4\n",
    "experiment/sized.yaml": f"{GLOBAL_HEADER}defaults: [{{/sizes: small}}]\nvalidation: ${{sizes.test}}\n",
    "on_demo.yaml": "defaults: [_self_, dataset: demo, model: null, method: none, decoder: cad]\n"
    "limit: 1\nvalidation: 2\nseed: 3\ndecoder: {weight: 9}\n",
    "paired.yaml": "defaults: [config, {optional pair: '${dataset}_${model}'}, _self_]\n",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config_name", "datasets", "extra_arguments"),
    [
        ("config", ["demo", "squad"], []),
        ("paired", ["demo", "squad"], ["+experiment=sized", "sizes=large"]),
        ("on_demo", [], []),
    ],
)
def test_every_cell_matches_hydra_compose(tmp_path, config_name, datasets, extra_arguments):
    write_files(tmp_path, DEFAULTS_LIST_FILES)
    names = {"model": ["gpt2", "gpt2-large"]}
    if datasets:
        names["dataset"] = datasets
    names["method"] = ["dco", "self_first", "two_parents", "family/nested", "with_dataset", "with_limit"]
    overrides = {group: ",".join(options) for group, options in names.items()}
    overrides |= dict(argument.lstrip("+").split("=") for argument in extra_arguments)
    composer = Composer(overrides, SearchPath(None, tmp_path, config_name))
    cells = CellResolver(composer).resolve_cells(composer.overrides)
    # Hydra needs the built-in files in its primary directory.
    shutil.copytree(BUILT_IN_DIRECTORY, tmp_path, dirs_exist_ok=True)
    for cell, selection in zip(cells, product(*names.values()), strict=True):
        arguments = [f"{group}={name}" for group, name in zip(names, selection, strict=True)]
        with initialize_config_dir(str(tmp_path), version_base="1.3"):
            config = compose(config_name, [*arguments, *extra_arguments])
        expected = OmegaConf.to_container(config, resolve=True)
        for key in "limit", "validation", "seed":
            assert getattr(cell.root.run, key) == expected[key]
        for group in COMPONENT_GROUPS:
            component = cell.components[group].value
            assert expected[group].pop("_target_").endswith(f".{type(component).__name__}")
            assert {key: getattr(component, key) for key in expected[group]} == expected[group]


def test_yaml_files_list_every_setting_and_match_class_defaults():
    composer = Composer({})
    assert dict(flatten_node(composer.loader.root_defaults)).keys() == ROOT_ANNOTATIONS.keys()
    for group in CELL_GROUPS:
        for name in SearchPath().list_config_files(group):
            component = composer.get_component(group, name)
            assert component.annotations.keys() - component.file_values.keys() <= {"path"}, name
            if group == "dataset":  # a task that is created in Python has the same defaults
                for setting in list_setting_fields(component.component_type):
                    if setting.default is not MISSING:
                        assert component.file_values[setting.name] == setting.default, (name, setting.name)


@pytest.fixture
def built_in_directory(tmp_path, monkeypatch):
    """A copy of conf/ that replaces the built-in directory."""
    directory = shutil.copytree(BUILT_IN_DIRECTORY, tmp_path / "built_in")
    for module in registry, yaml_source:
        monkeypatch.setattr(module, "BUILT_IN_DIRECTORY", directory)
    return directory


def test_config_dir_does_not_change_composition_of_built_in_files(cli, built_in_directory, tmp_path):
    write_files(built_in_directory, DEFAULTS_LIST_FILES)
    (tmp_path / "empty").mkdir()
    arguments = *BASE_ARGUMENTS, "method=self_first,two_parents", "--cfg", "job"
    output = cli(*arguments).out
    assert output == cli(*arguments, "--config-dir", "empty").out
    assert "alpha: 5.0" in output and "alpha: 9.0\n" in output and "positions: last" in output


def test_out_in_config_yaml_applies_to_every_command(cli, built_in_directory, tiny_model_directory, tmp_path):
    path = built_in_directory / "config.yaml"
    path.write_text(path.read_text().replace("out: results/runs", "out: elsewhere"))
    table = cli(f"model={tiny_model_directory}", "dataset=demo", "limit=2").out
    assert cli("report").out.strip() == table.strip()
    assert "elsewhere" in cale_bench.evaluate(tiny_model_directory, "demo", limit=2).folder[0]
    assert not (tmp_path / "results").exists()


def test_command_line_overrides_experiment(command, tmp_path):
    write_files(tmp_path, {"mine/experiment/quick.yaml": QUICK_EXPERIMENT})
    arguments = "-cd", "mine", "+experiment=quick"
    keys = "method.alpha limit validation"
    assert command.list_values(keys, *arguments) == [(3, 8, 8)]
    assert command.list_values(keys, *arguments, "limit=4", "method=dco,cale_a") == [(3, 4, 4)]
    assert command.list_values(keys, *arguments, "~method.alpha", "~limit=8") == [(5, None, None)]
    assert command.list_values(keys, "+experiment=mine/experiment/quick.yaml") == [(3, 8, 8)]
    assert "unknown setting of method=dco" in command.get_error(*arguments, "method=dco")
    assert "+experiment=\n  quick" in command.run_command("list", "-cd", "mine").stdout


@pytest.mark.slow
def test_experiment_setting_is_stored_like_command_line_override(tiny_cli, tmp_path):
    write_files(tmp_path, {"quick.yaml": QUICK_EXPERIMENT})
    table = tiny_cli("+experiment=quick.yaml", "method.layer=1").out
    explicit_result = tiny_cli("method=cale_a", "method.alpha=3", "limit=8", "method.layer=1")
    assert (explicit_result.out, explicit_result.computed) == (table, 0)
    assert read_stored_cells(tmp_path / "runs")["cale_a+greedy"][0]["changed"]["method.alpha"] == 3


@pytest.mark.parametrize(
    "text",
    [
        "hydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      model: org/a\n      seed: range(2)\n",
        "model: org/a\nseed: [0, 1]\n",
    ],
)
def test_experiment_supports_sweeps_and_hub_ids(command, tmp_path, text):
    write_files(tmp_path, {"sweep.yaml": GLOBAL_HEADER + text})
    values = command.list_values("model.path seed", "+experiment=sweep.yaml", "dataset=demo")
    assert values == [("org/a", 0), ("org/a", 1)]


EXPERIMENT_FILES = {
    "size/small.yaml": f"{GLOBAL_HEADER}limit: 3\n",
    "size/large.yaml": f"{GLOBAL_HEADER}limit: 300\n",
    "experiment/parent.yaml": f"{GLOBAL_HEADER}model: org/name\n",
    "method/nested.yaml": "defaults: [cale_a, strength@_here_: low]\n",
    "method/strength/low.yaml": "alpha: 2\n",
    "method/strength/high.yaml": "alpha: 15\n",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "arguments", "key", "expected"),
    [
        ("defaults: [parent, override /model: gpt2]", "dataset=demo", "model.name", ["gpt2"]),
        ("size: large", "model=gpt2 dataset=demo", "limit", [300]),
        (
            "defaults: [/size: small]\nhydra: {sweeper: {params: {size: 'small,large'}}}",
            "model=gpt2 dataset=demo",
            "limit",
            [3, 300],
        ),
        ("defaults: [override /method: none]", "table=cale2 model=gpt2", "", "unknown method of this table"),
        ("defaults: [override /method: null]", "model=gpt2 dataset=demo", "method.name", ["none"]),
        ("defaults:\n  - override /method: ???", "model=gpt2 dataset=demo", "", "Pass method=NAME"),
        ("", "model=gpt2 dataset=demo method=nested method/strength@method=high", "method.alpha", [15]),
        (
            "paths: {root: a}\nout: ${paths.root}",
            "model=gpt2 dataset=demo paths.rot=b",
            "",
            "mean paths.root",
        ),
        ("note: a, b\nout: ${note}", "model=gpt2 dataset=demo", "out", ["a, b"]),
        ("method: {alpha: 2}", "model=gpt2 dataset=demo method=dco", "", "'~method.alpha' removes it"),
    ],
)
def test_experiment_supports_groups_and_variables(command, tmp_path, text, arguments, key, expected):
    write_files(tmp_path / "mine", EXPERIMENT_FILES | {"experiment/e.yaml": GLOBAL_HEADER + text})
    arguments = "-cd", "mine", "+experiment=e", *arguments.split()
    if key:
        assert command.list_values(key, *arguments) == expected
    else:
        assert expected in command.get_error(*arguments, "--cfg", "job")


def test_sweep_over_experiments_creates_one_grid(command, tmp_path):
    write_files(
        tmp_path,
        {
            "mine/experiment/a.yaml": QUICK_EXPERIMENT,
            "mine/experiment/b.yaml": QUICK_EXPERIMENT.replace(": 3", ": 4"),
        },
    )
    cells = command.list_cells("-cd", "mine", "+experiment=glob(*)")
    assert [cell["method"].get("alpha") for cell in cells] == [None, 3, 4]
    assert "at least 12,000 cells" in command.get_error("-cd", "mine", "+experiment=a,b", "seed=range(6000)")


PRIMARY_CONFIG = (
    "defaults: [{model: gpt2}, {dataset: squad}, {method: cale_a}, _self_]\nout: here\nmethod: {alpha: 2}\n"
)


@pytest.mark.parametrize(
    "arguments",
    [
        "--config-path mine",
        "-cp mine -cn study",
        "--config-path=mine --config-name=study.yaml",
        "--config-name mine/study.yaml",
        "-cp mine -cn extended",
    ],
)
def test_primary_config_options_select_user_file(command, tmp_path, arguments):
    extended = (
        "defaults: [config, _self_]\n"
        + "out: here\nmodel: gpt2\ndataset: squad\nmethod: cale_a\nmethod.alpha: 2\n"
    )
    write_files(
        tmp_path / "mine",
        {"config.yaml": PRIMARY_CONFIG, "study.yaml": PRIMARY_CONFIG, "extended.yaml": extended},
    )
    keys = "dataset.name method.alpha decoder.name out seed"
    assert command.list_values(keys, *arguments.split(), "decoder=cad") == [("squad", 2, "cad", "here", 0)]


@pytest.mark.slow
def test_tables_and_figures_are_composed(command, tmp_path):
    write_files(
        tmp_path / "mine",
        {
            "table/small.yaml": "defaults: [cale2, _self_]\nmodel: gpt2\nlimit: 9\nvalidation: ${limit}\n",
            "figure/curve.yaml": "defaults: [cale_fig3, _self_]\nmodel: gpt2\nlimit: ${seed}\n",
            "experiment/paper.yaml": f"{GLOBAL_HEADER}defaults: [{{override /table: small}}]\nlimit: 4\n",
        },
    )
    keys = "model.name limit validation"
    assert set(command.list_values(keys, "-cd", "mine", "table=small")) == {("gpt2", 9, 9)}
    assert set(command.list_values(keys, "-cd", "mine", "+experiment=paper")) == {("gpt2", 4, 4)}
    assert set(command.list_values(keys, "-cd", "mine", "figure=curve", "seed=6")) == {("gpt2", 6, None)}
    assert set(command.list_values("method.name", "table=cale1", "method=glob(cale*)")) == {
        "none",
        "cale_a",
        "cale_r",
    }


def test_table_labels_are_not_parsed_as_yaml_scalars(cli, tiny_model_directory, tmp_path):
    labels = ["No", "1.10", "007", "Null", "'${the cost}'"]
    rows = "".join(f"  - {{label: {label}}}\n" for label in labels)
    write_files(tmp_path, {"t.yaml": f"dataset: demo\nrows:\n{rows}columns: [{{label: EM, metric: em}}]\n"})
    cli("table=t.yaml", f"model={tiny_model_directory}", "limit=1", "label=a")
    (path,) = tmp_path.glob("results/tables/*.csv")
    assert all(f",{label.strip("'")}," in path.read_text() for label in labels)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_experiment_supports_byte_order_mark_and_crlf(command, tmp_path, encoding):
    (tmp_path / "quick.yaml").write_text("# Quick\n" + QUICK_EXPERIMENT, encoding=encoding, newline="\r\n")
    assert command.list_values("method.alpha limit", "+experiment=quick.yaml") == [(3, 8)]


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("method/cale_a.yaml", "alpha: 9\n", "has the name of the built-in method=cale_a"),
        ("table/cale1.yaml", "title: Mine\n", "has the name of the built-in table=cale1"),
        ("config.yaml", "out: here\n", "pass --config-path"),
        ("experiment/e.yaml", "limit: 3\n", "# @package _global_"),
        ("experiment/e.yaml", f"{GLOBAL_HEADER}limt: 3\n", "Did you mean limit"),
        ("experiment/e.yaml", f"{GLOBAL_HEADER}method: {{_target_: a.B}}\n", "method/NAME.yaml"),
        (
            "experiment/e.yaml",
            f"{GLOBAL_HEADER}defaults: [{{override /hydra/launcher: joblib}}]\n",
            "cluster=slurm",
        ),
        ("experiment/e.yaml", f"{GLOBAL_HEADER}hydra: {{run: {{dir: a}}}}\n", "Use out="),
        (
            "experiment/e.yaml",
            f"{GLOBAL_HEADER}defaults: [{{override /decoder: cda}}]\n",
            "The names are: ad,",
        ),
        ("experiment/e.yaml", f"{GLOBAL_HEADER}defaults: [{{/decoder: cad}}]\n", "override decoder"),
        ("experiment/e.yaml", f"{GLOBAL_HEADER}defaults: [e]\n", "includes itself"),
        ("experiment/e.yaml", f"{GLOBAL_HEADER}defaults: cad\n", "must be a list"),
        ("experiment/e.yaml", "- a\n", "must be a mapping"),
    ],
)
def test_invalid_file_gives_one_line_error(command, tmp_path, path, text, message):
    write_files(tmp_path / "mine", {"experiment/e.yaml": GLOBAL_HEADER, path: text})
    assert message in command.get_error(*BASE_ARGUMENTS, "-cd", "mine", "+experiment=e")


def test_api_composes_inside_hydra_application(tiny_model_directory, tmp_path):
    write_files(tmp_path / "mine", {"experiment/quick.yaml": QUICK_EXPERIMENT})
    settings = {"method.layer": "range(2)", "method.alpha": "${limit}"}
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        table = cale_bench.evaluate(
            tiny_model_directory,
            "demo",
            settings=settings,
            experiment="quick",
            config_dir=tmp_path / "mine",
            out=tmp_path,
        )
    assert list(table.settings[1:]) == ["method.layer=0 method.alpha=8", "method.layer=1 method.alpha=8"]


@pytest.mark.slow
def test_documented_examples_run_with_installed_command(installed_command, tmp_path):
    text = (BUILT_IN_DIRECTORY.parent / "docs/configuration.md").read_text()
    write_files(
        tmp_path, {path: body for body, path in re.findall(r"```yaml\n(# (\S+)\n.*?)```", text, re.S)}
    )
    command_lines = re.findall(r"```sh\ncale-bench (.*)", text)
    outputs = [installed_command.run_command(*shlex.split(line)).stdout for line in command_lines]
    assert [len(list(yaml.safe_load_all(output))) for output in outputs] == [7, 3]
    assert "layer: supervised\n  alpha: 8.0" in outputs[1]
