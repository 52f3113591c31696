"""Each command writes a snapshot: an experiment file that reruns the command."""

import shutil

import pytest
import yaml

import cale_bench
from cale_bench.utils.jsonl import read_records
from tests.support.installed_command import InProcessCommand, InstalledCommand, write_files
from tests.support.paths import FIXTURES_DIRECTORY

GLOBAL_HEADER = "# @package _global_\n"
GPT2_COMMIT = "607a30d783dfa663caf39e06633721c8d4cfcd7e"
SCALING_SOURCE = """
from dataclasses import dataclass
from pathlib import Path

from cale_bench import Edit, Method, Site


@dataclass(frozen=True, kw_only=True)
class Scaling(Method):
    gain_file: str

    def edit(self, model):
        gain = float(Path(self.gain_file).read_text())
        return Edit({(Site.BLOCK_OUTPUT, 0): lambda hidden, state: gain * hidden})
"""
TABLE_YAML = """
title: Costs in ${oc.env:ALPHA}
dataset: demo
limit: 6
rows:
  - {label: Plain}
  - {label: Strong, method: strong}
  - {label: Opinion, dataset.prompt: opinion}
columns:
  - {label: EM, metric: em}
"""


def find_snapshot(directory):
    (path,) = directory.rglob("experiments/*.yaml")
    return path


def read_outputs(directory):
    """Return every generated text, since a random model's scores are all 0."""
    return {
        path.parent.name: [(sample["id"], sample["output"]) for sample in read_records(path)]
        for path in directory.rglob("samples.jsonl")
    }


@pytest.fixture
def empty_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("empty")


@pytest.mark.slow
def test_snapshot_reproduces_table_without_original_files(
    command, tiny_model_directory, tmp_path, empty_directory
):
    write_files(
        tmp_path,
        {
            "mine/method/strong.yaml": "defaults: [cale_a, _self_]\nalpha: ${oc.env:ALPHA}\n",
            "mine/experiment/small.yaml": f"{GLOBAL_HEADER}table: t.yaml\nseed: 3\nout: {tmp_path}/runs\n",
            "t.yaml": TABLE_YAML,
        },
    )
    first = command.run_command(
        "-cd", "mine", "+experiment=small", f"model={tiny_model_directory}", "validation=4", ALPHA="7"
    )
    shutil.copy(find_snapshot(tmp_path), empty_directory / "again.yaml")
    outputs = read_outputs(tmp_path)
    shutil.rmtree(tmp_path)
    second = InstalledCommand(empty_directory).run_command("+experiment=again.yaml")
    assert "0 of 3 cells are stored" in second.stderr and not tmp_path.exists()
    assert read_outputs(empty_directory) == outputs and len(outputs) == 3
    # The second table of each output has measured times.
    assert second.stdout.split("## ")[1] == first.stdout.split("## ")[1]
    assert "Costs in" in second.stdout and "ALPHA" in second.stdout


@pytest.mark.slow
def test_installed_command_reruns_grid_with_user_code_and_relative_paths(
    command, tiny_model_directory, tmp_path, empty_directory
):
    write_files(
        tmp_path,
        {
            "mine/scaling.py": SCALING_SOURCE,
            "mine/method/scale.yaml": "_target_: scaling.Scaling\ngain_file: gains/${seed}.txt\n",
            "gains/1.txt": "-3",
            "gains/2.txt": "0.1",
            "q.csv": "question,answer,context\nWho?,Ann,Ann did.\nWhat?,Tea,Tea is.\n",
        },
    )
    (tmp_path / "tiny").symlink_to(tiny_model_directory)
    prompt = r"dataset.template=${cost} \${tax} {context} {question}"
    arguments = (
        "model=./tiny",
        "dataset=q.csv",
        prompt,
        "dataset.max_new_tokens=3",
        "method=scale",
        "seed=1,2",
    )
    first = command.run_command("-cd", "mine", *arguments)
    shutil.copy(find_snapshot(tmp_path), empty_directory / "again.yaml")
    # Only the snapshot tells the new process where to import `scaling` from.
    second = InstalledCommand(empty_directory).run_command("--config-name", "again")
    assert second.stdout == first.stdout
    assert read_outputs(empty_directory) == read_outputs(tmp_path)
    assert find_snapshot(empty_directory).read_text() == find_snapshot(tmp_path).read_text()


@pytest.mark.slow
def test_snapshot_pins_commit_seed_and_sizes(cli, tmp_path):
    cli("model=gpt2", "dataset=demo", "limit=2", "decoder=glob(gr*)")
    path = find_snapshot(tmp_path)
    content = yaml.safe_load(path.read_text())
    (pin,) = content["snapshot"]["models"]
    assert (content["seed"], content["limit"], content["validation"]) == (0, 2, 2)
    assert pin["commit"] == GPT2_COMMIT
    write_files(tmp_path, {"mine/decoder/greater.yaml": "defaults: [cad]\n"})
    cell = yaml.safe_load(cli(f"+experiment={path}", "-cd", "mine", "limit=3", "--cfg", "job").out)
    assert (cell["model"]["revision"], cell["model"]["dtype"]) == (pin["commit"], pin["dtype"])
    assert (cell["limit"], cell["validation"], cell["decoder"]["name"]) == (3, None, "greedy")


@pytest.mark.slow
def test_snapshot_reproduces_figure(tiny_cli, cli, tmp_path):
    tiny_cli("figure=cale_fig3", "limit=2", "label=a")
    cli(f"+experiment={find_snapshot(tmp_path)}", "results=again")
    expected = (tmp_path / "results/figures/cale_fig3_a.csv").read_text()
    assert (tmp_path / "again/figures/cale_fig3_a.csv").read_text() == expected


@pytest.mark.slow
def test_evaluate_writes_snapshot(cli, tiny_model_directory, tmp_path):
    rows = [{"question": "Who?", "context": "Ann did.", "answer": "Ann"}]
    cale_bench.evaluate(
        tiny_model_directory, rows, decoder=["cad", "cd"], settings={"dataset.max_new_tokens": 2}
    )
    cli(f"+experiment={find_snapshot(tmp_path)}", "out=again")
    assert read_outputs(tmp_path / "again") == read_outputs(tmp_path / "results") != {}


def test_snapshot_omits_execution_settings_and_unused_secrets(tiny_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "s3cret-value")
    write_files(
        tmp_path / "mine",
        {
            "cluster/lab.yaml": "defaults: [slurm, _self_]\nsetup: export KEY=literal-secret\n",
            "keys/default.yaml": "api: ${oc.env:API_KEY}\npassword: s3cret\n",
            "experiment/e.yaml": GLOBAL_HEADER
            + "defaults: [/keys: default, override /cluster: lab]\nkv_gb: 1\n",
        },
    )
    tiny_cli("-cd", "mine", "+experiment=e", "~cluster", "limit=1", "device=cpu")
    text = find_snapshot(tmp_path).read_text()
    assert not [word for word in ("s3cret", "literal-secret", ": lab", "kv_gb", "device") if word in text]


@pytest.mark.slow
def test_changed_weights_are_reported(cli, tiny_model_directory, tmp_path):
    shutil.copytree(tiny_model_directory, tmp_path / "tiny")
    cli("model=./tiny", "dataset=demo", "limit=1")
    path = find_snapshot(tmp_path)
    assert "have changed" not in cli(f"+experiment={path}").err
    (tmp_path / "tiny/config.json").write_text((tiny_model_directory / "config.json").read_text() + "\n")
    assert "the files of ./tiny have changed" in cli(f"+experiment={path}").err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [("format: 1", "format: 2", "Upgrade cale-bench"), ("config_name:", "name:", "is not valid")],
)
def test_invalid_snapshot_is_rejected(tiny_cli, cli, tmp_path, old_text, new_text, message):
    tiny_cli("limit=1")
    path = find_snapshot(tmp_path)
    path.write_text(path.read_text().replace(old_text, new_text))
    assert message in cli(f"+experiment={path}", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        (["method=cale_a", "method.layer=1", "method.alpha=${oc.env:A,5}"], {"A": "tune:range(2,4)"}),
        (["decoder=${oc.env:D,greedy}", "validation=${oc.env:V,${limit}}"], {"D": "glob(c?d)", "V": "3"}),
        (["+experiment=sized", "seed=${now:%f}"], {"SIZE": "large"}),
        (["dataset=quiz"], {"COLUMN": "ask"}),
        (["out=store", "dataset=${out}/q.csv", "dataset.columns.question=ask"], {}),
        (["+experiment=with_study,sized"], {}),
        (["+experiment=strong,base", "method.layer=1"], {}),
    ],
)
def test_rerun_has_same_cells(tiny_cli, cli, tmp_path, monkeypatch, arguments, variables):
    write_files(
        tmp_path,
        {
            "store/q.csv": "ask,answer,context\nWho?,Ann,Ann did.\n",
            "mine/dataset/quiz.yaml": "defaults: [file]\npath: store/q.csv\n"
            "columns:\n  question: ${oc.env:COLUMN}\n",
            "mine/size/small.yaml": f"{GLOBAL_HEADER}decoder: cd\n",
            "mine/size/large.yaml": f"{GLOBAL_HEADER}decoder: cad\n",
            "mine/experiment/sized.yaml": GLOBAL_HEADER + "defaults:\n  - /size: ${oc.env:SIZE,small}\n",
            "mine/experiment/base.yaml": f"{GLOBAL_HEADER}gain: 3\n",
            "mine/experiment/strong.yaml": GLOBAL_HEADER
            + "defaults: [base]\nmethod: cale_a\nmethod.alpha: ${gain}\n",
            "mine/cluster-study.yaml": f"{GLOBAL_HEADER}decoder: coiecd\n",
            "mine/experiment/with_study.yaml": f"{GLOBAL_HEADER}defaults: [/cluster-study]\n",
        },
    )
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        first = tiny_cli("-cd", "mine", "limit=2", "dataset.max_new_tokens=1", *arguments)
    shutil.rmtree(tmp_path / "mine")
    (path,) = tmp_path.rglob("experiments/*.yaml")
    second = cli(f"+experiment={path}", f"out={path.parent.parent.name}")
    assert (second.out, second.computed) == (first.out, 0) and first.computed


@pytest.mark.slow
def test_rerun_applies_overrides_relative_to_its_working_directory(
    command, tiny_model_directory, tmp_path, empty_directory
):
    for directory in tmp_path, empty_directory:
        (directory / "tiny").symlink_to(tiny_model_directory)
    command.run_command(
        "model=./tiny", "dataset=demo", "limit=1", "method=cale_a", "method.layer=1", "method.alpha=3"
    )
    arguments = "~method.alpha", "model=./tiny,gpt2", "decoder=cd_amateur", "decoder.amateur=./tiny"
    values = InProcessCommand(empty_directory).list_values(
        "method.alpha model.name decoder.amateur", f"+experiment={find_snapshot(tmp_path)}", *arguments
    )
    local_path = str(empty_directory / "tiny")
    assert values == [(5, local_path, local_path), (5, "gpt2", local_path)]
    write_files(empty_directory, {"q1.csv": "", "q2.csv": ""})
    for argument in "dataset=q${seed}.csv", "dataset=choice(q1.csv,q2.csv)":
        arguments = f"+experiment={find_snapshot(tmp_path)}", "seed=1,2", argument
        paths = InProcessCommand(empty_directory).list_values("dataset.path", *arguments)
        assert set(paths) == {str(empty_directory / name) for name in ("q1.csv", "q2.csv")}


def test_format_1_snapshot_loads(command):
    path = FIXTURES_DIRECTORY / "snapshot_format_1.yaml"
    keys = "model.revision model.dtype method.name method.alpha method.layer seed limit"
    assert command.list_values(keys, f"+experiment={path}") == [
        (GPT2_COMMIT, "float32", "strong", 7, layer, 3, 2) for layer in (0, 1)
    ]
    assert set(command.list_values("method.alpha", f"+experiment={path}", ALPHA="2")) == {7}
    arguments = f"+experiment={path}", "method.alpha=${oc.env:ALPHA}"
    assert set(command.list_values("method.alpha", *arguments, ALPHA="2")) == {2}
