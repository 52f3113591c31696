"""Interpolations, sweeps and deletions on the command line."""

import pytest
import yaml

from tests.support.builders import read_stored_cells
from tests.support.installed_command import write_files

BASE_ARGUMENTS = "model=gpt2", "dataset=demo"
STEERING_SOURCE = """
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from cale_bench import Edit, Method


@dataclass(frozen=True, kw_only=True)
class Steering(Method):
    vectors: str
    gain: Annotated[float, Meta(gt=0)] = 1.5
    blocks: tuple[int, ...] = ()

    def edit(self, model):
        return Edit({})
"""


@pytest.fixture
def config_dir_arguments(tmp_path):
    """The --config-dir option, for a directory with a user's methods and decoder."""
    write_files(
        tmp_path / "mine",
        {
            "steering.py": STEERING_SOURCE,
            "method/steer.yaml": "_target_: steering.Steering\nvectors: vec/s${seed}.pt\ngain: 3\n",
            "decoder/same_model.yaml": "defaults: [cd_amateur, _self_]\namateur: ${model.path}\n",
            "method/from_env.yaml": "defaults: [cale_a, _self_]\nalpha: ${oc.env:ALPHA}\n",
        },
    )
    return "--config-dir", "mine"


def test_file_interpolations_resolve_per_cell_after_overrides(command, config_dir_arguments):
    values = command.list_values(
        "seed method.vectors", *BASE_ARGUMENTS, *config_dir_arguments, "method=steer", "seed=2,5"
    )
    assert values == [(2, "vec/s2.pt"), (5, "vec/s5.pt")]
    arguments = "model=gpt2,org/name", "dataset=demo", "decoder=same_model"
    assert command.list_values("model.name decoder.amateur", *arguments, *config_dir_arguments) == [
        ("gpt2", "openai-community/gpt2"),
        ("org/name", "org/name"),
    ]


def test_command_line_interpolations_resolve_per_cell(command):
    arguments = "limit=10,20", "validation=${limit}", "out=${oc.env:ROOT}/${model.name}-${limit}"
    assert command.list_values("limit validation out", *BASE_ARGUMENTS, *arguments, ROOT="a,b") == [
        (10, 10, "a,b/gpt2-10"),
        (20, 20, "a,b/gpt2-20"),
    ]
    arguments = (
        "method=cale_a",
        "decoder=cad",
        "+gain=2,3",
        "method.alpha=${gain}",
        "decoder.weight=${method.alpha}",
    )
    assert command.list_values("method.alpha decoder.weight", *BASE_ARGUMENTS, *arguments) == [(2, 2), (3, 3)]


def test_names_and_paths_support_interpolations(command):
    arguments = "model=ckpt/s${seed}", "dataset=${oc.env:DATASET}", "seed=1,2"
    assert command.list_values("model.name model.path dataset.name seed", *arguments, DATASET="squad") == [
        ("ckpt/s1", "ckpt/s1", "squad", 1),
        ("ckpt/s2", "ckpt/s2", "squad", 2),
    ]


def test_swept_variable_keeps_its_text_in_path(command):
    names = command.list_values("model.name", "model=ckpt/lr${lr}", "dataset=demo", "+lr=1e-4,0.10,0.1,3")
    assert names == ["ckpt/lr1e-4", "ckpt/lr0.10", "ckpt/lr0.1", "ckpt/lr3"]


def test_table_sizes_and_figure_settings_support_variables(command):
    arguments = "table=cale3", "model=gpt2", "method=none", "dataset=nq,squad", "+n=3", "limit=9"
    sizes = command.list_values("dataset.name limit", *arguments, "limit.nq=${n}", "limit.squad=${limit}")
    assert sizes == [("nq", 3), ("squad", 9)]
    assert "figure.trials=0" in command.get_error("figure=cale_fig4", "+n=0", "figure.trials=${n}")


@pytest.mark.slow
def test_report_reads_each_store_of_a_sweep(tiny_cli, cli):
    tiny_cli("seed=0,1", "limit=2", "out=runs/${seed}")
    assert cli("report", "out=choice(runs/0,runs/1)").out.count("## ") == 2
    assert "format has several values" in cli("report", "runs", "format=md,csv", status=2).err


def test_overridden_interpolation_is_not_resolved(command, config_dir_arguments):
    arguments = *BASE_ARGUMENTS, *config_dir_arguments, "method=from_env"
    assert command.list_values("method.alpha", *arguments, "method.alpha=2") == [2]
    assert command.list_values("method.alpha", *arguments, ALPHA="7") == [7]
    error = command.get_error(*arguments)
    assert "method.alpha" in error and "ALPHA" in error


def test_now_resolver_has_one_value_per_command(command):
    directories = command.list_values("out", *BASE_ARGUMENTS, "seed=range(3)", "out=${now:%f}/${seed}")
    assert len({directory.partition("/")[0] for directory in directories}) == 1 < len(directories)


def test_cfg_job_resolves_only_on_request(command):
    cell = yaml.safe_load(
        command.run_command(*BASE_ARGUMENTS, "limit=7", "validation=${limit}", "--cfg", "job").stdout
    )
    assert (cell["validation"], cell["data_dir"]) == ("${limit}", None)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("method.layer", "range(1,7,2)", [1, 3, 5]),
        ("method.layer", "choice(2,unsupervised)", [2, "unsupervised"]),
        ("method.alpha", "range(0.1,0.4,0.1)", [0.1, 0.2, 0.3]),
        ("method.alpha", "range(0.7,0.8,0.1)", [0.7]),
        ("method.alpha", "sort(3,1,2)", [1, 2, 3]),
        ("method.alpha", "2,2.0,.5", [2, 0.5]),
        ("method.alpha", "tune:range(2,5)", ["tune:2,3,4"]),
        ("method.alpha", "tune:choice(2,${seed})", ["tune:2,0"]),
        ("method.alpha", "tune:1.0000001,1.0000002", ["tune:1.0000001,1.0000002"]),
    ],
)
def test_setting_sweep_expands_to_expected_values(command, key, text, expected):
    assert command.list_values(key, *BASE_ARGUMENTS, "method=cale_a", f"{key}={text}") == expected


def test_names_and_text_settings_support_sweeps(command, config_dir_arguments):
    arguments = "model=choice(gpt2,org/name)", "dataset=demo", "method=glob(cale*,exclude=*_r)"
    assert command.list_values("model.name method.name", *arguments) == [
        (model, method) for model in ("gpt2", "org/name") for method in ("none", "cale_a")
    ]
    assert "file" not in command.list_values("dataset.name", "model=gpt2", "dataset=glob(*)")
    arguments = *BASE_ARGUMENTS, *config_dir_arguments, "method=steer"
    assert command.list_values("method.vectors", *arguments, "method.vectors=choice(a.pt,b.pt)") == [
        "a.pt",
        "b.pt",
    ]
    assert command.list_values("method.blocks", *arguments, "method.blocks=[1,2],[3]") == [[1, 2], [3]]


def test_sweep_runs_as_one_grid(command, tiny_model_directory, tmp_path):
    arguments = (
        f"model={tiny_model_directory}",
        "dataset=demo",
        "limit=2",
        "method=cale_a",
        "method.layer=range(2)",
    )
    result = command.run_command(*arguments, "method.alpha=1.0000001,1.0000002")
    assert result.stderr.count("Loading") == result.stderr.count("Testing") == result.stdout.count("## ") == 1
    assert len(list(tmp_path.rglob("run.json"))) == 5
    assert result.stdout.count("alpha=1.0000001") == result.stdout.count("alpha=1.0000002") == 2


@pytest.mark.slow
def test_each_cell_is_stored_in_its_interpolated_directory(tiny_cli, tmp_path):
    tiny_cli("seed=0,1", "limit=2", "out=runs/${seed}")
    seeds = [
        read_stored_cells(tmp_path / f"runs/{seed}")["none+greedy"][0]["config"]["seed"] for seed in (0, 1)
    ]
    assert seeds == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "tune: the guitar",
        "${seed} and \\${x}",
        "choice(a,b)",
        "'quoted'",
        "[a, b]",
        "{a: 1}",
        "NULL",
        "???",
        "1.10",
    ],
)
def test_prompt_is_literal_text(command, text):
    assert command.list_values("dataset.system", "model=gpt2", "dataset=q.csv", f"dataset.system={text}") == [
        text
    ]


def test_text_settings_are_not_reformatted(command, tmp_path):
    (tmp_path / "${seed}").mkdir()
    arguments = (
        "model.revision=1.10",
        "data_dir=${seed}",
        r"out=\${seed}, é",
        "cluster=slurm",
        "cluster.setup=a=${B}",
    )
    assert command.list_values("model.revision data_dir out cluster.setup", *BASE_ARGUMENTS, *arguments) == [
        ("1.10", "${seed}", "${seed}, é", "a=${B}")
    ]


def test_mapping_overrides_are_merged(command):
    arguments = (
        "model=gpt2",
        "dataset=q.csv",
        "dataset.columns={question:q,id:007}",
        "dataset.columns.answer=a",
    )
    assert command.list_values("dataset.columns", *arguments) == [
        {"question": "q", "id": "007", "answer": "a"}
    ]


def test_deletion_restores_default_or_reports_missing_value(command, config_dir_arguments):
    assert command.list_values(
        "method.gain", *BASE_ARGUMENTS, *config_dir_arguments, "method=steer", "~method.gain"
    ) == [1.5]
    assert command.list_values("data_dir", *BASE_ARGUMENTS, "~data_dir", CALE_BENCH_DATA="data") == [None]
    assert command.list_values("out", *BASE_ARGUMENTS, "~out") == ["results/runs"]
    assert command.list_values("method.name", *BASE_ARGUMENTS, "method=dco", "~method") == ["none"]
    assert "needs a value for vectors" in command.get_error(
        *BASE_ARGUMENTS, *config_dir_arguments, "method=steer", "~method.vectors"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hydra/launcher=submitit_slurm", "Use cluster=slurm"),
        ("hydra.run.dir=here", "Use out="),
        ("+hydra/sweeper=optuna", "tune: searches"),
        ("hydra.searchpath=[a]", "Use --config-dir"),
        ("--cfg hydra", "Use --cfg job"),
        ("--info", "Use --cfg job"),
        ("--resolve", "option of --cfg job"),
        ("out=${hydra:runtime.cwd}", "${hydra:...} does not apply"),
        ("method=cale_a method.alpha=interval(1,2)", "tune:range"),
        ("method=[cale_a,dco]", "method=a,b"),
        ("method=glob(z*)", "selects no value"),
        ("seed=range(0,3,0)", "a step other than 0"),
        ("seed=range(1", "cannot parse seed=range(1"),
        ("validation=${limt}", "cannot resolve validation"),
        ("limit=${limit}", "cannot resolve limit"),
        ("limit=???", "limit needs a value"),
        ("+limt=3", "Did you mean limit"),
        ("~limt", "Did you mean limit"),
        ("~seed=1", "its value is 0"),
        ("seed=range(1,3),5", "a sweep inside another"),
        ("model=${oc.env:UNSET_NAME}/a", "UNSET_NAME is not set"),
        ("against=${method.name}+greedy", "only a path can reference"),
        ("method=cale_a method.layer=tune:1,2 method.alpha=${method.layer}", "searched with tune:"),
        ("cluster=slurm cluster.shares=1,2", "cluster.shares has several values"),
        ("workers=1,2", "workers has several values"),
        ("label=a", "not a setting of a run"),
        ("method=steer method.gain=-1", "> 0"),
        ("seed=range(1000000000000)", "over 10,000 values"),
        ("seed=range(101) limit=range(1,101)", "at least 10,100 cells"),
        ("method=cale_a method.alpha=tune:range(0,1,1e-12)", "over 10,000 values"),
        ("method=dco method.beta=tune:range(1,200) method.tau=tune:range(1,200)", "39,601 trials"),
        (
            "method=dco decoder=cad method.beta=tune:range(1,200) decoder.weight=tune:range(1,200)",
            "39,601 trials",
        ),
    ],
)
def test_invalid_override_gives_one_line_error(command, config_dir_arguments, arguments, message):
    assert message in command.get_error(*BASE_ARGUMENTS, *config_dir_arguments, *arguments.split())


@pytest.mark.slow
def test_installed_command_prints_one_line_error(installed_command):
    assert "cannot resolve validation" in installed_command.get_error(*BASE_ARGUMENTS, "validation=${limt}")


def test_trial_limit_includes_layer_candidates(tiny_cli):
    result = tiny_cli("method=cale_a", "method.alpha=tune:range(1,4001)", status=2)
    assert "12,000 trials" in result.err and not result.loads


def test_redundant_hydra_settings_are_accepted(command):
    assert len(command.list_cells(*BASE_ARGUMENTS, "hydra.mode=MULTIRUN", "hydra.job.chdir=False")) == 1


@pytest.mark.parametrize("argument", ["--help", "list"])
def test_help_and_list_do_not_import_hydra(installed_command, argument):
    assert "omegaconf" not in installed_command.run_command(argument, PYTHONPROFILEIMPORTTIME="1").stderr
