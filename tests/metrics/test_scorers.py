"""XSum's three metrics, and what happens when a scorer is missing, changes or fails."""

import csv
import io
import json
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from cale_bench.metrics import bertscore, factkb
from cale_bench.metrics.bertscore import BERTScore
from cale_bench.metrics.factkb import FactKB
from cale_bench.metrics.rouge import compute_rouge_l
from cale_bench.models.files import ModelFiles
from cale_bench.runner import inference, scoring
from tests.support.builders import read_stored_cells

ROBERTA = "FacebookAI/roberta-base"
TINY_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "vocab_size": 50265,
    "max_position_embeddings": 514,
    "initializer_range": 0.5,
}
PAIRS = [
    ("Lisbon flooded overnight.", "Heavy rain has flooded Lisbon."),
    ("Nothing", "A much longer summary, which makes the other texts of its batch need padding."),
    (" \n", "An empty candidate scores nothing."),
    ("word " * 600, "Longer than the encoder's maximum length."),
]


def save_tiny_encoder(model_type, auto_class, directory, seed=0, **config_overrides):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **TINY_CONFIG | config_overrides)
    auto_class.from_config(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def classifier_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    return save_tiny_encoder("roberta", AutoModelForSequenceClassification, directory)


def compute_scores(scorer, pairs=PAIRS):
    """Return the score of each (prediction, reference) pair. The reference is both summary and article."""
    samples = [
        {"prediction": prediction, "answers": [reference], "reference": {"article": reference}}
        for prediction, reference in pairs
    ]
    score_samples = scorer.fetch_files(None).load_score_function("cpu")
    return [scores[scorer.metrics[0]] for scores in score_samples(samples)]


@torch.no_grad()
def compute_reference_bertscore(path, layer, prefix):
    """Return the BERTScore F1 of each of PAIRS from its definition, with `prefix` before each text."""
    model = AutoModel.from_pretrained(path, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(path)

    def embed_text(text):
        inputs = tokenizer(prefix + text.strip(), truncation=True, max_length=512, return_tensors="pt")
        hidden_states = model(inputs.input_ids, output_hidden_states=True).hidden_states[layer][0]
        return torch.nn.functional.normalize(hidden_states, dim=-1)  # [tokens, width]

    def compute_f1(prediction, reference):
        similarity = embed_text(prediction) @ embed_text(reference).T
        precision = similarity.amax(1)[1:-1].mean()
        recall = similarity.amax(0)[1:-1].mean()
        return float(2 * precision * recall / (precision + recall))

    return [compute_f1(prediction, reference) if prediction.strip() else 0 for prediction, reference in PAIRS]


def test_rouge_l_matches_known_values():
    # Without stemming, "cats" does not match "cat".
    assert compute_rouge_l("The cats sat down.", "the cat sat") == pytest.approx(2 * 2 / (4 + 3))
    assert compute_rouge_l("c d . a b", "a b c d") == 1
    assert compute_rouge_l("c d. a b", "a b c d") == 0.5
    assert compute_rouge_l("", "a") == 0


@pytest.mark.slow
def test_bertscore_on_roberta_adds_prefix_space():
    expected = compute_reference_bertscore(ROBERTA, 10, prefix=" ")
    assert compute_scores(BERTScore(ROBERTA, None)) == pytest.approx(expected, abs=1e-5)
    # The comparison is meaningful only if the tokenizer adds no space by default.
    default_tokens = AutoTokenizer.from_pretrained(ROBERTA).tokenize("Lisbon")
    assert not default_tokens[0].startswith("\u0120")


@pytest.mark.slow
def test_bertscore_supports_checkpoint_format_of_paper_model(tmp_path):
    """The checkpoint is a float16 DeBERTa in a .bin file, with no maximum length and "t5" in its path."""
    directory = save_tiny_encoder("deberta", AutoModel, tmp_path / "test5", relative_attention=True)
    model = AutoModel.from_pretrained(directory).half()
    model.save_pretrained(directory)
    (directory / "model.safetensors").unlink()
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    # DeBERTa's tokenizer has the same file format as RoBERTa's.
    tokenizer_directory = ModelFiles.from_path(ROBERTA, "main").fetch_tokenizer()
    for name in "vocab.json", "merges.txt":
        shutil.copy(tokenizer_directory / name, directory)
    special_tokens = {
        "cls_token": "<s>",
        "sep_token": "</s>",
        "pad_token": "<pad>",
        "unk_token": "<unk>",
        "mask_token": "<mask>",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(special_tokens))
    assert AutoTokenizer.from_pretrained(directory).model_max_length > 2**64
    expected = compute_reference_bertscore(directory, 2, prefix="")
    assert compute_scores(BERTScore(str(directory), 2)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@torch.no_grad()
def test_batched_factkb_matches_unbatched_reference(classifier_directory):
    model = AutoModelForSequenceClassification.from_pretrained(classifier_directory)
    tokenizer = AutoTokenizer.from_pretrained(ROBERTA)
    pairs = [
        *PAIRS,
        ("", "Nothing was said."),
        *((f"Summary {index}.", "An article. " * 20 * index) for index in range(1, 12)),
    ]
    expected = []
    for pair in pairs:
        inputs = tokenizer([list(pair)], padding="max_length", truncation=True, return_tensors="pt")
        expected.append(float(model(**inputs).logits.softmax(-1)[0, 1]))
    assert compute_scores(FactKB(str(classifier_directory)), pairs) == pytest.approx(expected, abs=1e-5)
    assert max(expected) - min(expected) > 0.01


def test_only_paper_scorers_have_unqualified_metric_names():
    names = [
        scorer.metrics[0]
        for scorer in (
            BERTScore(bertscore.PAPER_MODEL, None),
            BERTScore(bertscore.PAPER_MODEL, 9),
            BERTScore(ROBERTA, None),
            FactKB(factkb.PAPER_MODEL),
            FactKB("./FactKB"),
        )
    ]
    assert names == [
        "bertscore_f1",
        "bertscore_f1@microsoft/deberta-xlarge-mnli:9",
        "bertscore_f1@FacebookAI/roberta-base",
        "factkb",
        "factkb@./FactKB",
    ]


XSUM_ARGUMENTS = (
    "dataset=xsum",
    "dataset.max_new_tokens=4",
    "dataset.bertscore_model=null",
    "dataset.factkb_model=./judge",
)
FACTKB_METRIC = "factkb@./judge"


@pytest.mark.slow
def test_unavailable_scorer_is_reported_before_loading_and_can_run_later(
    chat_cli, cli, classifier_directory, tmp_path
):
    result = chat_cli(*XSUM_ARGUMENTS, "decoder=cad", "limit=5")
    assert result.err.index(f"{FACTKB_METRIC} will be a dash") < result.err.index("Loading")
    assert "scorer unavailable" in result.out and "scorer unavailable" in cli("report", "runs").out
    initial_cells = read_stored_cells(tmp_path / "runs")
    assert list(initial_cells["none+cad"][0]["metrics"]) == ["rouge_l"]
    shutil.copytree(classifier_directory, tmp_path / "judge")
    result = cli("score", "runs")
    assert not result.loads and "unavailable" not in result.out
    for name, (record, samples) in read_stored_cells(tmp_path / "runs").items():
        pairs = [(sample["output"], sample["reference"]["article"]) for sample in samples]
        expected = 100 * sum(compute_scores(FactKB("./judge"), pairs)) / 5
        assert record["metrics"][FACTKB_METRIC] == pytest.approx(expected, abs=1e-3)
        assert [sample["tokens"] for sample in samples] == [
            sample["tokens"] for sample in initial_cells[name][1]
        ]


@pytest.mark.slow
def test_scores_are_cached_until_scorer_changes(
    chat_cli, cli, classifier_directory, tiny_chat_model_directory, toy_data, tmp_path
):
    def read_metrics():
        return read_stored_cells(tmp_path / "runs")["none+greedy"][0]["metrics"]

    shutil.copytree(classifier_directory, tmp_path / "judge")
    chat_cli(*XSUM_ARGUMENTS, "limit=3")
    first_metrics = read_metrics()
    script = "import sys; from cale_bench.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    cli_defaults = (
        f"model={tiny_chat_model_directory}",
        "model.dtype=float32",
        f"data_dir={toy_data}",
        "out=runs",
        "limit=3",
    )
    subprocess.run(
        [sys.executable, "-c", script, *XSUM_ARGUMENTS, *cli_defaults], check=True, capture_output=True
    )
    save_tiny_encoder("roberta", AutoModelForSequenceClassification, tmp_path / "judge", seed=1)
    assert (
        chat_cli(*XSUM_ARGUMENTS, "limit=3").loads == 0
        and read_metrics()[FACTKB_METRIC] != first_metrics[FACTKB_METRIC]
    )
    second_metrics = read_metrics()
    cli("score", "runs", f"dataset.factkb_model={classifier_directory}")
    assert read_metrics() == second_metrics | {
        f"factkb@{classifier_directory}": pytest.approx(first_metrics[FACTKB_METRIC])
    }
    assert "unknown setting of score" in cli("score", "runs", "dataset.max_new_tokens=9", status=2).err


@pytest.mark.slow
def test_language_model_is_freed_before_scorer_loads(chat_cli, classifier_directory, tmp_path, monkeypatch):
    model_references = []
    models_at_scorer_load = []
    load_model = inference.load_model
    load_encoder = factkb.load_encoder

    def load_and_track_model(*arguments):
        model, tokenizer = load_model(*arguments)
        model_references.append(weakref.ref(model.hf_model))
        return model, tokenizer

    def record_model_and_load_encoder(*arguments):
        models_at_scorer_load.append(model_references[0]())
        return load_encoder(*arguments)

    monkeypatch.setattr(inference, "load_model", load_and_track_model)
    monkeypatch.setattr(factkb, "load_encoder", record_model_and_load_encoder)
    shutil.copytree(classifier_directory, tmp_path / "judge")
    chat_cli(*XSUM_ARGUMENTS, "dataset=xsum,triviaqa", "method=dco", "limit=2")
    assert models_at_scorer_load == [None] and len(model_references) == 1


@pytest.mark.slow
def test_scorer_failure_keeps_samples_and_finished_scores(
    chat_cli, classifier_directory, tmp_path, monkeypatch
):
    load_model = FactKB._load_model
    scored_batches = []

    def load_failing_model(self, *arguments):
        score_samples = load_model(self, *arguments)

        def score_first_batch_only(samples):
            if scored_batches:
                raise ZeroDivisionError("division by zero")
            scored_batches.append(samples)
            return score_samples(samples)

        return score_first_batch_only

    shutil.copytree(classifier_directory, tmp_path / "judge")
    with monkeypatch.context() as patch:
        patch.setattr(FactKB, "_load_model", load_failing_model)
        patch.setattr(scoring, "SCORER_BATCH_SIZE", 2)
        result = chat_cli(*XSUM_ARGUMENTS, "limit=5", status=2)
    assert "scorer failed" in result.out and "division by zero" in result.err
    record, samples = read_stored_cells(tmp_path / "runs")["none+greedy"]
    assert len(samples) == 5 and list(record["metrics"]) == ["rouge_l"]
    result = chat_cli(*XSUM_ARGUMENTS, "limit=5")
    assert result.loads == 0 and "Scoring 3 outputs" in result.err and "failed" not in result.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"dataset.factkb_model={ROBERTA}", "is not a classifier with two labels"),
        ("dataset.bertscore_model=./judge dataset.bertscore_layer=2", "has no tokenizer"),
        (f"dataset.bertscore_model={ROBERTA} dataset.bertscore_layer=13", "from 1 to 12"),
    ],
)
def test_invalid_scorer_is_reported_before_loading(
    chat_cli, classifier_directory, tmp_path, settings, message
):
    shutil.copytree(classifier_directory, tmp_path / "judge")
    result = chat_cli(*XSUM_ARGUMENTS, "dataset.factkb_model=null", *settings.split(), "limit=2")
    assert result.err.index(message) < result.err.index("Loading")
    assert list(read_stored_cells(tmp_path / "runs")["none+greedy"][0]["metrics"]) == ["rouge_l"]


@pytest.mark.slow
def test_scores_from_different_scorer_versions_are_not_compared(
    chat_cli, cli, classifier_directory, tmp_path, monkeypatch
):
    def read_deltas():
        rows = csv.DictReader(io.StringIO(cli("report", "runs", "format=csv").out))
        return {row["metric"]: row["delta"] for row in rows if row["decoder"] == "cad"}

    shutil.copytree(classifier_directory, tmp_path / "judge")
    chat_cli(*XSUM_ARGUMENTS, "limit=3", "decoder=cad")
    save_tiny_encoder("roberta", AutoModelForSequenceClassification, tmp_path / "judge", seed=1)
    chat_cli(*XSUM_ARGUMENTS, "limit=3")
    assert read_deltas()["rouge_l"] and not read_deltas()[FACTKB_METRIC]
    assert "where its scorer changed" in cli("report", "runs").out
    with monkeypatch.context() as patch:
        patch.setattr(FactKB, "_load_model", lambda *_: 1 / 0)
        chat_cli(*XSUM_ARGUMENTS, "limit=3", "decoder=cad", status=2)
    assert FACTKB_METRIC not in read_stored_cells(tmp_path / "runs")["none+cad"][0]["metrics"]
    cli("score", "runs")
    assert read_deltas()[FACTKB_METRIC]


@pytest.mark.slow
def test_failure_on_later_dataset_leaves_earlier_dataset_scored(chat_cli, classifier_directory, tmp_path):
    shutil.copytree(classifier_directory, tmp_path / "judge")
    (tmp_path / "long.csv").write_text(f"question,answer\n{'why ' * 3000},a\n")
    result = chat_cli(*XSUM_ARGUMENTS, "dataset=xsum,long.csv", "limit=2", status=2)
    assert "does not fit" in result.err and FACTKB_METRIC in result.out
    assert FACTKB_METRIC in json.loads(next(tmp_path.glob("runs/*/xsum/*/run.json")).read_text())["metrics"]
