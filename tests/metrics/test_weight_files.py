"""A scorer's weight files are checked before generation, and only the trusted one is loaded unsafely."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from cale_bench.metrics import bertscore, legacy_weights
from cale_bench.metrics.bertscore import BERTScore
from cale_bench.metrics.encoders import PINNED_REVISIONS
from cale_bench.metrics.factkb import FactKB
from cale_bench.utils import hashing
from cale_bench.utils.errors import BenchError
from cale_bench.utils.hashing import compute_digest
from tests.support.builders import read_stored_cells
from tests.support.mock_hub import start_mock_hub

SAMPLES = [
    {"prediction": prediction, "answers": [text], "reference": {"article": text}}
    for prediction, text in [("Lisbon flooded.", "Rain has flooded Lisbon."), ("Nothing", "Roads are shut.")]
]
BIN_SHARDS = ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000\n"
PAPER_COMMIT = PINNED_REVISIONS[bertscore.PAPER_MODEL]
XSUM_ARGUMENTS = ["dataset=xsum", "dataset.max_new_tokens=2", "dataset.bertscore_layer=2", "limit=2"]


class MarkerFilePickle:
    """Unpickling it creates `path`, which shows that a pickle was executed."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture(scope="module")
def model():
    """A tiny DeBERTa with the attention settings of the paper's model."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "deberta",
        hidden_size=16,
        pooler_hidden_size=16,
        intermediate_size=16,
        num_attention_heads=2,
        num_hidden_layers=3,
        initializer_range=0.5,
        relative_attention=True,
        pos_att_type="c2p|p2c",
        position_biased_input=False,
    )
    return AutoModelForSequenceClassification.from_config(config)


@pytest.fixture(scope="module")
def safetensors_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("safetensors")
    model.save_pretrained(directory)
    AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def expected_scores(safetensors_directory, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:  # `isolated_cache` is not active at module scope
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        return compute_scores(safetensors_directory)


@pytest.fixture
def directory(safetensors_directory, tmp_path):
    """A model directory with everything but weights."""
    ignore = shutil.ignore_patterns("model.safetensors")
    return shutil.copytree(safetensors_directory, tmp_path / "scorer", ignore=ignore)


@pytest.fixture
def trusted_path(model, directory, monkeypatch):
    """A legacy file in `directory` whose hash is the trusted one. An old checkpoint may hold non-tensors."""
    path = directory / "pytorch_model.bin"
    save_legacy(model.state_dict() | {"config": {"hidden_size": 16}}, path)
    monkeypatch.setattr(legacy_weights, "TRUSTED_SHA256", hashlib.sha256(path.read_bytes()).hexdigest())
    return path


@pytest.fixture
def hub(isolated_cache, start_http_server, monkeypatch, tmp_path):
    return start_mock_hub(start_http_server, monkeypatch, tmp_path)


def save_legacy(value, path):
    torch.save(value, path, _use_new_zipfile_serialization=False)


def write_index(directory, weight_map):
    index = {"metadata": {}, "weight_map": weight_map}
    (directory / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def save_weights(model, directory, layout):
    """Save `model` in one of LAYOUTS, and return the path of the last weight file."""
    state_dict = model.state_dict()
    if layout == "safetensors":
        model.save_pretrained(directory)
    elif layout == "safetensors_shards":
        model.save_pretrained(directory, max_shard_size="1MB")
    elif layout == "bin":
        torch.save(state_dict, directory / "pytorch_model.bin")
    else:
        weight_map = {key: BIN_SHARDS[index % 2] for index, key in enumerate(state_dict)}
        for shard in BIN_SHARDS:
            tensors = {key: tensor for key, tensor in state_dict.items() if weight_map[key] == shard}
            torch.save(tensors, directory / shard)
        write_index(directory, weight_map)
    paths = sorted(directory.glob(f"*.{layout.removesuffix('_shards')}"))
    assert (len(paths) > 1) == layout.endswith("_shards")
    return paths[-1]


def compute_scores(directory):
    scorers = BERTScore(str(directory), 2), FactKB(str(directory))
    return [
        scores[scorer.metrics[0]]
        for scorer in scorers
        for scores in scorer.fetch_files(None).load_score_function("cpu")(SAMPLES)
    ]


def get_fetch_error(name):
    """Return the message of the error that both scorers raise in `fetch_files`."""
    messages = set()
    for scorer in BERTScore(str(name), 2), FactKB(str(name)):
        with pytest.raises(BenchError) as error_info:
            scorer.fetch_files(None)
        messages.add(str(error_info.value))
    (message,) = messages
    return message


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


LAYOUTS = ["safetensors", "safetensors_shards", "bin", "bin_shards"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_every_layout_gives_same_scores(model, directory, expected_scores, layout):
    save_weights(model, directory, layout)
    assert compute_scores(directory) == pytest.approx(expected_scores, abs=1e-6)


@pytest.mark.slow
def test_trusted_legacy_file_loads_from_any_directory(trusted_path, directory, expected_scores):
    assert compute_scores(directory) == pytest.approx(expected_scores, abs=1e-6)
    assert len(set(expected_scores)) == len(expected_scores)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("damage", "cause", "fix"),
    [
        (lambda content: content[: len(content) // 2], "truncated or damaged", "download {path} again"),
        (lambda content: LFS_POINTER, "Git LFS pointer", "`git lfs pull` in {path.parent}"),
        (lambda content: b"", "damaged|not a PyTorch checkpoint", "download {path} again"),
    ],
    ids=["truncated", "lfs_pointer", "empty"],
)
def test_damaged_file_is_reported_by_fetch(model, directory, layout, damage, cause, fix):
    path = save_weights(model, directory, layout)
    BERTScore(str(directory), 2).fetch_files(None)  # the cached result must not outlive the file's content
    path.write_bytes(damage(path.read_bytes()))
    first_line, second_line = get_fetch_error(directory).splitlines()
    assert first_line.startswith(f"{path.name} of {directory} ")
    assert any(option in first_line for option in cause.split("|"))
    assert fix.format(path=path) in second_line


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["bin", "bin_shards"])
@pytest.mark.parametrize(("save", "cause"), [(save_legacy, "legacy"), (torch.save, "weights_only=True")])
def test_unsafe_pickle_is_reported_by_fetch_and_never_executed(
    model, directory, expected_scores, tmp_path, layout, save, cause
):
    path = save_weights(model, directory, layout)
    marker_path = tmp_path / "executed"
    save(torch.load(path) | {"extra": MarkerFilePickle(marker_path)}, path)
    first_line, second_line = get_fetch_error(directory).splitlines()
    assert first_line.startswith(path.name) and cause in first_line
    assert not marker_path.exists()

    assert "torch.load(path, weights_only=False), write back only its tensors with torch.save" in second_line
    state_dict = torch.load(path, weights_only=False)
    torch.save({key: value for key, value in state_dict.items() if torch.is_tensor(value)}, path)
    assert marker_path.exists()
    assert compute_scores(directory) == pytest.approx(expected_scores, abs=1e-6)


def test_zip_that_is_not_a_state_dict_is_reported_by_fetch(directory):
    path = directory / "pytorch_model.bin"
    torch.save(torch.zeros(1), path)
    assert "holds a Tensor, not a state dict" in get_fetch_error(directory)
    with ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "")
    assert f"pytorch_model.bin of {directory} cannot be read" in get_fetch_error(directory)


def test_incomplete_shards_are_reported_by_fetch(model, directory):
    save_weights(model, directory, "bin_shards")
    missing_path = save_weights(model, directory, "safetensors_shards")
    missing_path.unlink()  # transformers would not fall back to the complete .bin shards
    assert f"has no {missing_path.name}" in get_fetch_error(directory)
    index_path = directory / "model.safetensors.index.json"
    index_path.write_text(json.dumps({"metadata": {}, "weight_map": {"weight": BIN_SHARDS[0]}}))
    assert f"lists {BIN_SHARDS[0]}, not a .safetensors file" in get_fetch_error(directory)
    index_path.write_text("{}")
    assert f"{index_path.name} of {directory} lacks its metadata or weight_map" in get_fetch_error(directory)


def test_trusted_hash_does_not_apply_to_another_shard(trusted_path, directory, tmp_path):
    trusted_path.rename(directory / BIN_SHARDS[0])
    save_legacy({"extra": MarkerFilePickle(tmp_path / "executed")}, directory / BIN_SHARDS[1])
    write_index(directory, {"weight": BIN_SHARDS[0], "extra": BIN_SHARDS[1]})
    assert "legacy" in get_fetch_error(directory)
    assert not (tmp_path / "executed").exists()


def test_trusted_hash_does_not_apply_to_the_file_that_the_config_names(trusted_path, directory, tmp_path):
    save_legacy({"extra": MarkerFilePickle(tmp_path / "executed")}, directory / "adapter_model.bin")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"transformers_weights": "adapter_model.bin"}))
    assert get_fetch_error(directory).startswith("adapter_model.bin")
    assert not (tmp_path / "executed").exists()


@pytest.mark.slow
def test_only_the_file_that_would_be_loaded_is_checked(model, directory, expected_scores):
    save_weights(model, directory, "safetensors")
    (directory / "pytorch_model.bin").write_bytes(LFS_POINTER)
    assert compute_scores(directory) == expected_scores


def test_trusted_file_that_changes_after_fetch_is_not_loaded(trusted_path, directory, tmp_path):
    fetched = BERTScore(str(directory), 2).fetch_files(None)
    save_legacy({"extra": MarkerFilePickle(tmp_path / "executed")}, trusted_path)
    with pytest.raises(BenchError, match="no longer has the trusted SHA-256"):
        fetched.load_score_function("cpu")
    assert "legacy" in get_fetch_error(directory)
    assert not (tmp_path / "executed").exists()


def test_trusted_file_that_changes_after_it_is_hashed_is_not_read_again(trusted_path, tmp_path, monkeypatch):
    original_load = torch.load

    def replace_and_load(*arguments, **options):
        save_legacy({"extra": MarkerFilePickle(tmp_path / "executed")}, trusted_path)
        return original_load(*arguments, **options)

    monkeypatch.setattr(torch, "load", replace_and_load)
    assert "classifier.weight" in legacy_weights.load_state_dict(trusted_path)
    assert not (tmp_path / "executed").exists()


def test_unloadable_scorer_is_reported_before_generation(chat_cli, model, directory, tmp_path):
    save_legacy(model.state_dict(), directory / "pytorch_model.bin")
    result = chat_cli(*XSUM_ARGUMENTS, "dataset.bertscore_model=./scorer", "dataset.factkb_model=null")
    assert result.err.index("If you trust it") < result.err.index("Loading")
    record, _ = read_stored_cells(tmp_path / "runs")["none+greedy"]
    assert (
        "pytorch_model.bin of scorer is in PyTorch's legacy" in record["unscored"]["bertscore_f1@./scorer:2"]
    )


@pytest.mark.slow
def test_default_model_is_pinned_and_runs_offline_after_download(
    hub, cli, chat_cli, trusted_path, directory, toy_data, tmp_path, record_calls
):
    hub.push_commit(bertscore.PAPER_MODEL, PAPER_COMMIT, read_files(directory))
    hub.push_commit(bertscore.PAPER_MODEL, "b" * 40, read_files(directory) | {"pytorch_model.bin": b"new"})
    hash_calls = record_calls(hashing, "compute_file_digest")
    settings = "dataset=xsum", "dataset.bertscore_layer=2", "dataset.factkb_model=null"
    cli("download", *settings, f"data_dir={toy_data}")
    hub.is_available = False
    hub.requested_paths.clear()
    chat_cli(*XSUM_ARGUMENTS, *settings)
    _, samples = read_stored_cells(tmp_path / "runs")["none+greedy"]
    # Stored scores hold this version, so it must depend only on VERSION and the commit.
    expected = {f"bertscore_f1@{bertscore.PAPER_MODEL}:2": compute_digest(1, PAPER_COMMIT)}
    assert [sample["scored_by"] for sample in samples] == [expected] * 2
    assert len(hash_calls) == 1
    assert not hub.requested_paths


@pytest.mark.slow
def test_suggested_command_repairs_a_damaged_hub_file(hub, model, directory):
    save_weights(model, directory, "bin")
    hub.push_commit("owner/scorer", "a" * 40, read_files(directory))
    BERTScore("owner/scorer", 2).fetch_files(None)
    (cached_path,) = Path(hub.environment["HF_HUB_CACHE"]).glob("*/snapshots/*/pytorch_model.bin")
    cached_path.write_bytes(cached_path.read_bytes()[:1000])
    program, *arguments = get_fetch_error("owner/scorer").split("`")[1].split()
    environment = os.environ | hub.environment | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    subprocess.run([Path(sys.executable).with_name(program), *arguments], env=environment, check=True)
    assert compute_scores("owner/scorer") == compute_scores(directory)


@pytest.mark.slow
def test_cached_command_checks_bin_files_without_importing_torch(
    chat_cli, model, directory, trusted_path, tiny_chat_model_directory, toy_data, tmp_path
):
    zip_directory = shutil.copytree(directory, tmp_path / "zip")
    save_weights(model, zip_directory, "bin")
    arguments = [*XSUM_ARGUMENTS, "dataset.bertscore_model=./scorer", "dataset.factkb_model=./zip"]
    chat_cli(*arguments)
    script = (
        "import sys; from cale_bench.cli.main import main; from cale_bench.metrics import legacy_weights; "
        f"legacy_weights.TRUSTED_SHA256 = {legacy_weights.TRUSTED_SHA256!r}; "
        "sys.exit(main() or 'torch' in sys.modules)"
    )
    arguments += [
        f"model={tiny_chat_model_directory}",
        "model.dtype=float32",
        f"data_dir={toy_data}",
        "out=runs",
    ]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "unavailable" not in result.stderr
