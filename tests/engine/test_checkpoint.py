"""Which of a checkpoint's files and settings affect a run, and which are ignored or rejected."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import AutoTokenizer

from cale_bench.engine.checkpoint import inspect_checkpoint
from cale_bench.engine.engine import Engine
from cale_bench.engine.jobs import Job, Stream
from cale_bench.engine.loading.loader import load_model
from cale_bench.engine.model import Model
from cale_bench.models.settings import ModelSettings
from cale_bench.utils.errors import BenchError
from tests.support.builders import build_component, create_tiny_hf_model, read_stored_cells
from tests.support.tiny_checkpoints import TOKENIZER_VOCABULARY_SIZE, update_json_file


@pytest.fixture
def model_directory(tiny_model_directory, tmp_path):
    """A writable copy of the tiny checkpoint, which `model=model` selects."""
    return shutil.copytree(tiny_model_directory, tmp_path / "model")


def generate_samples(tiny_cli, output_directory):
    """Run the checkpoint in `model_directory` on three rows, and return the stored samples."""
    settings = ("limit=3", "dataset.length=free", "dataset.max_new_tokens=12")
    tiny_cli("model=model", *settings, f"out={output_directory}")
    _, samples = read_stored_cells(output_directory)["none+greedy"]
    return samples


@pytest.mark.slow
def test_sampling_and_repetition_defaults_are_ignored(tiny_cli, model_directory, tmp_path):
    expected = [sample["tokens"] for sample in generate_samples(tiny_cli, tmp_path / "before")]
    update_json_file(
        model_directory / "generation_config.json",
        do_sample=True,
        temperature=5.0,
        repetition_penalty=9.0,
        no_repeat_ngram_size=1,
        suppress_tokens=expected[0],
        max_new_tokens=1,
    )
    assert [sample["tokens"] for sample in generate_samples(tiny_cli, tmp_path / "after")] == expected


@pytest.mark.slow
@pytest.mark.parametrize("file_name", ["generation_config.json", "config.json"])
def test_every_eos_id_stops_generation(tiny_cli, model_directory, tmp_path, file_name):
    tokens = generate_samples(tiny_cli, tmp_path / "before")[0]["tokens"]
    update_json_file(model_directory / file_name, eos_token_id=[2, tokens[2]])
    sample = generate_samples(tiny_cli, tmp_path / "after")[0]
    assert sample["tokens"] == tokens[: tokens.index(tokens[2])]
    assert sample["stop"] == "eos"


@pytest.mark.parametrize("is_shard", [False, True])
def test_pickled_weights_are_not_read(tiny_cli, model_directory, is_shard):
    weights_path = model_directory / "model.safetensors"
    weights = load_file(weights_path)
    torch.save(weights, model_directory / "pytorch_model.bin")
    weights_path.rename(model_directory / ("other.safetensors" if is_shard else "unused"))
    if is_shard:
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "pytorch_model.bin")}
        (model_directory / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "Pickled" in tiny_cli("model=model", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "status"), [("llama", 0), ("custom", 2)])
def test_remote_code_is_not_run(tiny_cli, model_directory, tmp_path, model_type, status):
    """A built-in architecture loads despite `auto_map`: Phi-3's checkpoints have code that is not needed."""
    marker_path = tmp_path / "executed"
    (model_directory / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    update_json_file(model_directory / "config.json", model_type=model_type, auto_map=auto_map)
    update_json_file(
        model_directory / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Tokenizer"]}
    )
    result = tiny_cli("model=model", "limit=1", status=status)
    assert ("needs remote code" in result.err) == bool(status)
    assert not marker_path.exists()


def test_nan_in_one_row_reports_that_row_and_completes_no_cell(tiny_cli, model_directory, tmp_path):
    hf_model = create_tiny_hf_model("llama3", vocab_size=TOKENIZER_VOCABULARY_SIZE)
    (nan_token,) = AutoTokenizer.from_pretrained(model_directory).encode("~", add_special_tokens=False)
    hf_model.get_input_embeddings().weight[nan_token] = torch.nan
    hf_model.save_pretrained(model_directory)
    (tmp_path / "rows.csv").write_text("id,question,answer\nq1,Who?,a\nq2,Who~?,b\nq3,Why?,c\n")
    assert "row q2 are NaN" in tiny_cli("model=model", "dataset=./rows.csv", status=2).err
    assert not any(json.loads(path.read_text())["complete"] for path in tmp_path.rglob("run.json"))


@pytest.mark.parametrize("architecture", ["llama3", "gemma2"])  # without and with logit soft-capping
@pytest.mark.parametrize("value", [torch.inf, -torch.inf])
def test_infinite_logit_reports_the_row(architecture, value):
    model = Model(create_tiny_hf_model(architecture))
    model.lm_head.weight[50, 0] = value
    job = Job((Stream((5, 6, 7)),), build_component("decoder", "greedy").scores, name="row q7")
    with pytest.raises(BenchError, match="row q7 are NaN or infinite"):
        list(Engine(model).run([[job]]))


@pytest.mark.slow
def test_checkpoint_with_only_a_sentencepiece_model_loads(tiny_cli, model_directory, tmp_path):
    for path in model_directory.glob("tokenizer*"):
        path.unlink()
    (model_directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    rows = build_component("dataset", "demo").load_splits(None).test
    with (model_directory / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=(row.context for row in rows),
            model_writer=file,
            model_type="bpe",
            vocab_size=TOKENIZER_VOCABULARY_SIZE,
            byte_fallback=True,
        )
    processor = SentencePieceProcessor(str(model_directory / "tokenizer.model"))
    samples = generate_samples(tiny_cli, tmp_path / "runs")
    assert all(sample["tokens"] for sample in samples)
    checkpoint = inspect_checkpoint("model", ModelSettings(path=str(model_directory)), "cpu")
    _, tokenizer = load_model(checkpoint, "cpu")
    for sample in samples:
        assert list(tokenizer.encode_plain(sample["prompt"]))[-8:] == processor.encode(sample["prompt"])[-8:]
