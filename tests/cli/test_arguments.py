"""The command line's syntax and its error messages."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest
import yaml

from cale_bench.cli.main import HELP_TEXT
from cale_bench.config.registry import COMPONENT_GROUPS, SearchPath
from tests.support.builders import read_stored_cells
from tests.support.installed_command import InstalledCommand
from tests.support.paths import DOCS_DIRECTORY, REPOSITORY_ROOT


def list_cells(cli, *arguments):
    """Return the config that `--cfg job` prints for each cell."""
    return list(yaml.safe_load_all(cli(*arguments, "--cfg", "job").out))


def test_override_applies_only_to_components_that_have_its_key(cli):
    cells = list_cells(
        cli, "-m", "model=gpt2", "dataset=demo", "method=cale_a,dco", "+method.alpha=2,3", "method.tau=0.5"
    )
    methods = [
        (cell["method"]["name"], cell["method"].get("alpha"), cell["method"].get("tau")) for cell in cells
    ]
    assert methods == [("none", None, None), ("cale_a", 2, None), ("cale_a", 3, None), ("dco", None, 0.5)]


def test_paths_and_free_text_are_literal(cli):
    arguments = "model=org/name", "dataset=./Who's ${é}.csv", "dataset.columns.question=a, b", "out=x=[1]"
    (cell,) = list_cells(cli, *arguments)
    assert cell["model"]["path"] == "org/name"
    assert cell["dataset"]["path"] == "./Who's ${é}.csv"
    assert cell["dataset"]["columns"] == {"question": "a, b"}
    assert cell["out"] == "x=[1]"


@pytest.mark.slow
def test_built_in_names_are_listed_and_compose(cli):
    listed_names = cli("list").out.split()
    names_by_group = {
        group: sorted(SearchPath().list_config_files(group).keys() - {"any", "file"})
        for group in COMPONENT_GROUPS
    }
    assert all(name in listed_names for names in names_by_group.values() for name in names)
    cells = list_cells(cli, *(f"{group}={','.join(names_by_group[group])}" for group in ("model", "dataset")))
    assert len(cells) == 16 * 15


@pytest.mark.parametrize("argument", ["--help", "list"])
def test_help_and_list_import_neither_hydra_nor_torch(argument):
    script = (
        "import sys; from cale_bench.cli.main import main\n"
        "assert main() == 0\n"
        "assert sys.modules.keys().isdisjoint({'hydra', 'torch'})"
    )
    result = subprocess.run([sys.executable, "-c", script, argument], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [HELP_TEXT, REPOSITORY_ROOT / "README.md", DOCS_DIRECTORY / "configuration.md"],
    ids=["help", "readme", "configuration"],
)
def test_documented_commands_compose(cli, source):
    text = source if isinstance(source, str) else source.read_text()
    commands = re.findall(r"^ *cale-bench (model=(?!NAME)[^#\n]*)", text, re.MULTILINE)
    assert commands
    for command in commands:
        assert list_cells(cli, *shlex.split(command))


def test_user_method_runs_from_config_dir(tiny_cli, tmp_path):
    config_directory = tmp_path / "user configs é"
    (config_directory / "method").mkdir(parents=True)
    (config_directory / "method/strong.yaml").write_text("defaults: [cale_a, _self_]\nalpha: 9\nlayer: 1\n")
    tiny_cli("--config-dir", str(config_directory), "method=strong", "limit=2")
    record, _ = read_stored_cells(tmp_path / "runs")["strong+greedy"]
    assert record["config"]["method"]["alpha"] == 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("method=cale-a", "Did you mean cale_a"),
        ("model=gtp2", "Did you mean gpt2"),
        ("dataset=hotpot", "Choose from: counterfact"),
        ("limt=3", "Did you mean limit"),
        ("method=cale_r method.alpha=2", "unknown setting of method=cale_r"),
        ("method=cale_a method.layer=40", "layers 0-3"),
        ("method=cale_a method.layer=tune:1,-1", "layers 0-3"),
        ("method=cale_a method.layer=best", "a whole number, supervised"),
        ("method=cale_a method.layer=paper_sup", "Table 4 has no layer"),
        ("method=cale_a method.alpha=nan", "a number"),
        ("method=cale_a method.positions=tune:all,last", "cannot be tuned"),
        ("method=dco method.end=9", "end <= 4"),
        ("decoder=cad decoder.weight=1,2 against=none+cad", "matches 2 cells"),
        ("against=cad", "METHOD+DECODER"),
        ("limit=0", "above 0"),
        ("limit=", "no value"),
        ("device=cuda:99", "device=cpu"),
        ("model.dtype=float16", "bfloat16, float32"),
        ("model.chat=true", "no chat template"),
        ("model=./absent", "no config.json"),
        ("dataset=./absent.csv", "no file absent.csv"),
        ("dataset=demo,squad data_dir=absent", "validation.parquet is missing"),
        ("dataset=no_context.csv decoder=cad", "decoder=cad needs contexts"),
        ("dataset=no_context.csv method=cale_a", "method.layer=N"),
        ("dataset.shots=-1", "0 or more"),
        ("dataset.shots=100", "at most 99"),
        ("dataset=ifeval dataset.shots=1", "no answers to show"),
        ("dataset=musique dataset.setting=cot_open_book dataset.shots=18", "only 17"),
        ("dataset=truthfulqa dataset.subset=known", "It takes: total"),
        ("dataset=xsum dataset.length=gold", "unknown setting of dataset=xsum"),
        ("method=ircan method.neurons=0", "1 or more"),
        ("method=ircan method.chosen=3", "unknown setting of method=ircan"),
        ("method=ircan dataset=no_context.csv", "method=ircan needs contexts"),
        ("method=iti method.heads=17", "has 16 heads"),
        ("decoder=decore_static decoder.heads=-1", "has 16 heads"),
        ("decoder=ad decoder.layer=4", "layers 0-3"),
        ("decoder=dola_high method=early_exit method.layer=0", "reads block 1"),
        ("decoder=cd_amateur", "decoder.amateur=NAME"),
        ("decoder=cd_amateur decoder.amateur=gpt2", "gpt2 has a vocabulary of 50,257"),
        ("dataset=no_context.csv dataset.prompt=opinion", "dataset.prompt=opinion needs contexts"),
        ("--frobnicate", "key=value"),
        ("reprot", "Did you mean report"),
    ],
)
def test_invalid_setting_is_rejected_before_weights_load(tiny_cli, tmp_path, arguments, message):
    (tmp_path / "no_context.csv").write_text("question,answer\nq,a\n")
    result = tiny_cli(*arguments.split(), status=2)
    assert message in result.err
    assert len(result.err.splitlines()) <= 2
    assert result.loads == 0
    assert result.out == ""


def truncate_weights(model_directory):
    os.truncate(model_directory / "model.safetensors", 5000)


def set_unsupported_model_type(model_directory):
    (model_directory / "config.json").write_text('{"model_type": "bert"}')


def delete_tokenizer_files(model_directory):
    for path in model_directory.glob("tokenizer*"):
        path.unlink()


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "message"),
    [
        (truncate_weights, "complete safetensors"),
        (set_unsupported_model_type, "'bert' is not supported"),
        (delete_tokenizer_files, "tokenizer"),
    ],
)
def test_corrupt_checkpoint_is_rejected(
    tiny_cli, tiny_model_directory, tmp_path, corrupt_checkpoint, message
):
    corrupt_checkpoint(shutil.copytree(tiny_model_directory, tmp_path / "model"))
    assert message in tiny_cli("model=model", status=2).err


def run_with_empty_hub_cache(tmp_path, *arguments, status, **environment):
    environment = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")} | environment
    return InstalledCommand(tmp_path).run_command(*arguments, status=status, **environment)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error_code", "message"), [("GatedRepo", "Request access at"), ("RepoNotFound", "Check the name")]
)
def test_hub_authorization_error_names_fix(tmp_path, start_http_server, error_code, message):
    class UnauthorizedHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", error_code)
            self.end_headers()

    endpoint = start_http_server(UnauthorizedHandler)
    arguments = "model=llama3.1-8b", "method=cale_a", "dataset=nq_swap"
    result = run_with_empty_hub_cache(tmp_path, *arguments, status=2, HF_ENDPOINT=endpoint)
    assert len(result.stderr.splitlines()) == 1
    assert message in result.stderr
    assert "hf auth login" in result.stderr


@pytest.mark.slow
def test_offline_error_names_fix(tmp_path, tiny_model_directory):
    for model, hint in ("gpt2", "specify a local directory"), (tiny_model_directory, "data_dir=DIR"):
        result = run_with_empty_hub_cache(
            tmp_path, f"model={model}", "dataset=squad", status=2, HF_HUB_OFFLINE="1"
        )
        assert len(result.stderr.splitlines()) == 2
        assert hint in result.stderr
