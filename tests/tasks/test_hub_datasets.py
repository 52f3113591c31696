"""Which commit of a hub dataset is read, and what a run records about it."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from huggingface_hub import file_download
from huggingface_hub.utils import WeakFileLock

from cale_bench.tasks.cale.counterfact import COUNTERFACT_DATASET
from cale_bench.tasks.cale.nq import NQ_DATASET, NQ_SWAP_DATASET
from cale_bench.tasks.cale.squad import SQUAD_DATASET
from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import get_cache_directory
from tests.support.builders import build_component, read_stored_cells
from tests.support.lock_process import make_failing_flock
from tests.support.mock_hub import start_mock_hub

FIRST_COMMIT = "a" * 40
SECOND_COMMIT = "b" * 40
HUB_DATASETS = {
    "counterfact": COUNTERFACT_DATASET,
    "nq": NQ_DATASET,
    "nq_swap": NQ_SWAP_DATASET,
    "squad": SQUAD_DATASET,
}
SPLIT_NAMES = {
    "counterfact": ["test", "train"],
    "nq": ["validation", "train"],
    "nq_swap": ["dev"],
    "squad": ["validation", "train"],
}
# SQuAD's files are in the directory of a named config. The other repositories use data/.
SQUAD_CARD = b"""---
configs:
- config_name: plain_text
  data_files:
  - split: train
    path: plain_text/train-*
  - split: validation
    path: plain_text/validation-*
  default: true
---
"""


@pytest.fixture
def hub(isolated_cache, start_http_server, monkeypatch, tmp_path):
    return start_mock_hub(start_http_server, monkeypatch, tmp_path)


def create_record(name, text, index):
    question = f"{text} {index}"
    if name == "counterfact":
        rewrite = {"prompt": "{} lies in", "subject": question, "target_true": {"str": "Peru"}}
        return {
            "case_id": question,
            "requested_rewrite": rewrite,
            "paraphrase_prompts": [f"{question} is in"],
        }
    if name == "nq_swap":
        return {"question": question, "sub_context": "Bo did.", "sub_answer": ["Bo"], "org_answer": ["Ann"]}
    answers = {"text": ["Ann"]} if name == "squad" else ["Ann"]
    return {"id": question, "question": question, "context": "Ann did.", "answers": answers}


def create_parquet(name, text):
    return pd.DataFrame(create_record(name, text, index) for index in range(40)).to_parquet()


def push_dataset(hub, name, commit=None, label="old"):
    """Each question contains `label` and its split's name. Return the revisions that a run should record."""
    dataset = HUB_DATASETS[name]
    commit = commit or dataset.pinned_commit or FIRST_COMMIT
    directory = "plain_text" if name == "squad" else "data"
    files = {"README.md": SQUAD_CARD if name == "squad" else b"# Dataset card"}
    for split in SPLIT_NAMES[name]:
        files[f"{directory}/{split}-00000-of-00001.parquet"] = create_parquet(name, f"{label} {split}")
    hub.push_commit(dataset.hub_id, commit, files)
    return {dataset.hub_id: commit}


def write_data_dir(directory, name):
    (directory / name).mkdir(parents=True)
    for split in SPLIT_NAMES[name]:
        (directory / name / f"{split}.parquet").write_bytes(create_parquet(name, f"old {split}"))
    return directory


def load_splits(name, data_dir=None):
    return build_component("dataset", name).load_splits(data_dir)


@pytest.mark.parametrize("name", HUB_DATASETS)
def test_hub_and_data_dir_give_the_same_rows_and_only_the_hub_gives_a_commit(hub, name, tmp_path):
    expected_revisions = push_dataset(hub, name)
    splits = load_splits(name)
    assert splits.revisions == expected_revisions
    assert replace(splits, revisions={}) == load_splits(name, write_data_dir(tmp_path / "data", name))
    assert splits.test and splits.validation
    assert all(("train" in row.question) == (name != "nq_swap") for row in splits.validation)


@pytest.mark.parametrize("name", ["counterfact", "nq_swap", "squad"])
def test_pinned_dataset_ignores_main(hub, name):
    expected_revisions = push_dataset(hub, name)
    push_dataset(hub, name, SECOND_COMMIT, label="new")
    splits = load_splits(name)
    assert splits.revisions == expected_revisions
    assert all(row.question.startswith("old") for row in splits.test + splits.validation)


def test_unpinned_dataset_keeps_its_first_commit_until_its_cache_is_deleted(hub):
    push_dataset(hub, "nq")
    first_splits = load_splits("nq")
    new_revisions = push_dataset(hub, "nq", SECOND_COMMIT, label="new")
    hub.requested_paths.clear()
    assert load_splits("nq") == first_splits
    assert not hub.requested_paths

    (train_path,) = get_cache_directory().rglob("train-*.parquet")
    train_path.unlink()
    assert load_splits("nq") == first_splits  # the missing split comes from the same commit as the other

    shutil.rmtree(get_cache_directory() / "datasets" / NQ_DATASET.hub_id)
    splits = load_splits("nq")
    assert splits.revisions == new_revisions
    assert all(row.question.startswith("new") for row in splits.test + splits.validation)


def test_unloadable_commit_is_not_cached(hub):
    hub.push_commit(NQ_DATASET.hub_id, FIRST_COMMIT, {"README.md": b"# No data yet"})
    with pytest.raises(BenchError, match=f"could not download {NQ_DATASET.hub_id} at main"):
        load_splits("nq")
    expected_revisions = push_dataset(hub, "nq", SECOND_COMMIT)
    assert load_splits("nq").revisions == expected_revisions


def test_another_cached_commit_never_replaces_the_pinned_one(hub):
    push_dataset(hub, "nq_swap", SECOND_COMMIT, label="new")
    replace(NQ_SWAP_DATASET, pinned_commit=None).read_splits(["dev"], None)
    hub.is_available = False
    with pytest.raises(BenchError, match=f"NQ-Swap at {NQ_SWAP_DATASET.pinned_commit}"):
        load_splits("nq_swap")


@pytest.mark.slow
def test_offline_run_records_the_commits_of_the_tested_and_fit_datasets(
    hub, cli, tiny_model_directory, tmp_path
):
    nq_revisions = push_dataset(hub, "nq")
    squad_revisions = push_dataset(hub, "squad")
    cli("download", "dataset=nq", "fit.dataset=squad")
    hub.is_available = False
    hub.requested_paths.clear()
    shutil.rmtree(hub.environment["HF_HUB_CACHE"])
    arguments = [
        f"model={tiny_model_directory}",
        "dataset=nq",
        "fit.dataset=squad",
        "method=cale_a",
        "limit=2",
    ]
    cli(*arguments, "out=runs")
    cells = read_stored_cells(tmp_path / "runs")
    assert cells["none+greedy"][0]["dataset_revisions"] == nq_revisions
    assert cells["cale_a+greedy"][0]["dataset_revisions"] == nq_revisions | squad_revisions

    script = "import sys; from cale_bench.cli.main import main; sys.exit(main() or 'datasets' in sys.modules)"
    command = [sys.executable, "-c", script, *arguments, "out=runs"]
    subprocess.run(command, env=os.environ | hub.environment, check=True, capture_output=True)
    assert read_stored_cells(tmp_path / "runs") == cells
    assert not hub.requested_paths


@pytest.mark.slow
def test_cross_fitted_run_records_the_commit_of_its_fit_dataset(hub, chat_cli, tmp_path):
    expected_revisions = push_dataset(hub, "nq_swap")
    questions = [row.question for row in load_splits("nq_swap").validation]
    questions += [f"another question {index}" for index in range(10)]
    pd.DataFrame({"question": questions, "context": "Bo did.", "answer": "Bo"}).to_csv(
        "quiz.csv", index=False
    )
    chat_cli("dataset=quiz.csv", "fit.dataset=nq_swap", "method=cale_a", "limit=2", "data_dir=null")
    cells = read_stored_cells(tmp_path / "runs")
    assert "folds" in cells["cale_a+greedy"][0]["fit"]
    assert cells["cale_a+greedy"][0]["dataset_revisions"] == expected_revisions
    assert cells["none+greedy"][0]["dataset_revisions"] == {}


@pytest.mark.slow
def test_data_dir_run_has_the_same_id_and_records_no_commit(hub, tiny_cli, tmp_path):
    expected_revisions = push_dataset(hub, "squad")
    arguments = ["dataset=squad", "dataset.shots=1", "method=cale_a", "limit=2"]
    tiny_cli(*arguments, "out=from_hub")
    tiny_cli(*arguments, "out=from_data_dir", f"data_dir={write_data_dir(tmp_path / 'data', 'squad')}")
    hub_record, _ = read_stored_cells(Path("from_hub"))["cale_a+greedy"]
    local_record, _ = read_stored_cells(Path("from_data_dir"))["cale_a+greedy"]
    assert hub_record["id"] == local_record["id"]
    assert hub_record["dataset_revisions"] == expected_revisions
    assert local_record["dataset_revisions"] == {}
    tiny_cli(*arguments, "out=from_hub", f"data_dir={tmp_path / 'data'}")
    assert read_stored_cells(Path("from_hub"))["cale_a+greedy"][0]["dataset_revisions"] == expected_revisions


def test_download_needs_no_flock_in_caches(hub, monkeypatch, tmp_path):
    flock = fcntl.flock
    failing_flock = make_failing_flock(errno.ENOLCK)

    def flock_outside_caches(descriptor, operation):
        is_in_cache = Path(f"/proc/self/fd/{descriptor}").resolve().is_relative_to(tmp_path)
        return (failing_flock if is_in_cache else flock)(descriptor, operation)

    expected_revisions = push_dataset(hub, "nq_swap")
    monkeypatch.setattr(fcntl, "flock", flock_outside_caches)
    monkeypatch.setattr(file_download, "WeakFileLock", WeakFileLock)  # as in a new process
    assert load_splits("nq_swap").revisions == expected_revisions
