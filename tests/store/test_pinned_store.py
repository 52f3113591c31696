"""The commands that wrote fixtures/pinned_store/runs must find all of their results in it.

A failure means that a cache key or a stored name changed, so that users would lose their stored results.
The keys also depend on portable_checkpoint.py, the rows of toy_data.py and the fixture's Python files.

After adding a component to COMMANDS, or deliberately changing a `version`, add the missing results with

    UPDATE_PINNED_STORE=1 pytest tests/store/test_pinned_store.py
"""

import json
import os
import shlex
import shutil
import sys
from importlib.metadata import version

import pytest
import torch

from cale_bench.config import plugins
from tests.support.paths import FIXTURES_DIRECTORY, REPOSITORY_ROOT
from tests.support.portable_checkpoint import save_classifier, save_language_model

FIXTURE_DIRECTORY = FIXTURES_DIRECTORY / "pinned_store"
CONFIG_DIRECTORY = REPOSITORY_ROOT / "conf"
LM_EVAL_VERSION = "0.4.13"  # part of the version of the stored IFEval scores

COMMON_ARGUMENTS = "model=models/tiny model.dtype=float32 device=cpu data_dir=data out=runs limit=2"
HEAD_DETECTION_ARGUMENTS = "decoder.needles=1 decoder.lengths=1 decoder.depths=2 decoder.max_length=100"
COMMANDS = [
    # Methods, and their fits
    "dataset=demo method=cale_a method.layer=supervised",
    "dataset=demo method=cale_r method.layer=unsupervised",
    "dataset=demo method=early_exit method.layer=2",
    "dataset=demo method=ircan method.neurons=2 method.boost=tune:2,3 method.steps=2",
    "dataset=demo method=iti validation=5",
    # Decoders
    "dataset=demo decoder=ad,adacad,cd,coiecd,dola_high,dola_low",
    "dataset=demo decoder=cad decoder.weight=tune:0.5,1",
    "dataset=demo decoder=cd_amateur decoder.amateur=models/amateur",
    f"dataset=demo decoder=decore_entropy,decore_static {HEAD_DETECTION_ARGUMENTS}",
    f"dataset=demo decoder=decore_entropy_lite decoder.amateur=models/amateur {HEAD_DETECTION_ARGUMENTS}",
    # Datasets, and their scorers
    "dataset=counterfact,memotrap,nq,nq_swap,squad,strategyqa,truthfulqa",
    "dataset=ifeval,musique,nq_open,nq_open_oracle,nq_swap_4shot,triviaqa dataset.max_new_tokens=4",
    "dataset=xsum dataset.max_new_tokens=4 dataset.factkb_model=models/classifier "
    "dataset.bertscore_model=models/classifier dataset.bertscore_layer=1",
    "dataset=questions.jsonl dataset.max_new_tokens=4",
    "dataset=demo dataset.subset=unknown",
    # A user's components and table
    "--config-dir components dataset=demo method=scale_attention,amplify_from_last_token,double_update",
    "--config-dir components dataset=demo decoder=contrast_when_uncertain",
    "--config-dir components table=pinned",
    # One figure for each type of measurement
    "figure=cale_fig3 dataset=demo",
    "figure=dco_heads dataset=demo",
    # This one needs a correct output, so the first answer in questions.jsonl is what the model generates.
    "figure=cale_fig5 dataset=questions.jsonl dataset.max_new_tokens=4 method.layer=1",
]


@pytest.fixture
def working_directory(tmp_path, toy_data, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # --config-dir extends it
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    (tmp_path / "data").symlink_to(toy_data)
    save_language_model(tmp_path / "models" / "tiny")
    save_language_model(tmp_path / "models" / "amateur")
    save_classifier(tmp_path / "models" / "classifier")
    yield tmp_path
    plugins.unload_modules()


@pytest.fixture
def forward_calls():
    """The class name of each torch module that is called during the test."""
    class_names = []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: class_names.append(type(module).__name__)
    ):
        yield class_names


def run_command(cli, command):
    cli(*shlex.split(f"{command} {COMMON_ARGUMENTS}"))


def read_store(working_directory):
    """Return the content of each result file by its relative path, without machine-specific parts."""
    store_directory = working_directory / "runs"
    contents = {}
    for path in sorted(store_directory.rglob("*")):
        # Snapshots (.yaml) depend on the release, and images on matplotlib. Neither is a cache.
        if path.is_file() and path.suffix in (".json", ".jsonl", ".npz", ".npy"):
            content = path.read_bytes().replace(json.dumps(str(working_directory)).encode(), b'"."')
            contents[path.relative_to(store_directory).as_posix()] = content
    return contents


def normalize_content(relative_path, content):
    """Remove what a command may change without recomputing an output."""
    if relative_path.startswith(("tables/", "figures/")):
        return json.loads(content) | {"created": None}
    if "/ifeval/" in relative_path and version("lm-eval") != LM_EVAL_VERSION:
        return None
    return content


def update_fixture(cli, working_directory):
    for command in COMMANDS:
        run_command(cli, command)
    for relative_path, content in read_store(working_directory).items():
        path = FIXTURE_DIRECTORY / "runs" / relative_path
        if not path.exists() or path.suffix == ".jsonl":  # fit files grow
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def test_commands_recompute_nothing(cli, working_directory, forward_calls):
    if os.environ.get("UPDATE_PINNED_STORE"):
        update_fixture(cli, working_directory)
        pytest.skip("the fixture was updated; run again without UPDATE_PINNED_STORE")
    expected_files = read_store(working_directory)
    for command in COMMANDS:
        run_command(cli, command)
        assert not forward_calls, f"`{command}` ran a model"
        assert read_store(working_directory).keys() == expected_files.keys(), command
    for path, content in read_store(working_directory).items():
        assert normalize_content(path, content) == normalize_content(path, expected_files[path]), path


@pytest.mark.parametrize("group", ["method", "decoder", "dataset"])
def test_every_built_in_component_is_covered(group):
    built_in_names = {path.stem for path in (CONFIG_DIRECTORY / group).glob("[!_]*.yaml")}
    stored_names = {json.loads(path.read_text())[group] for path in FIXTURE_DIRECTORY.rglob("run.json")}
    stored_names = {"file" if name == "questions.jsonl" else name for name in stored_names}
    assert built_in_names
    assert built_in_names <= stored_names
