"""Retrieval head detection, DeCoRe, and the decoders that use an amateur model."""

import json
import random
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from cale_bench.decoders.base import Branch, Decoder
from cale_bench.decoders.decore.decoder import create_head_mask
from cale_bench.decoders.decore.head_selection import get_published_ranking
from cale_bench.decoders.decore.needles import Needles
from cale_bench.decoders.decore.retrieval_heads import detect_heads, rank_heads
from cale_bench.engine import eager_forward
from cale_bench.engine.architectures import Shape
from cale_bench.engine.checkpoint import inspect_checkpoint
from cale_bench.engine.eager_forward import ForwardTrace
from cale_bench.engine.edits import Site
from cale_bench.methods.base import Method
from cale_bench.models.settings import ModelSettings
from cale_bench.runner.fitting.fit_data import SharedFitState, StoredFitData
from cale_bench.runner.model_store import ModelStore
from cale_bench.runner.scoring import ScorerManager
from cale_bench.runner.session import ModelSession
from cale_bench.runner.variant import BASELINE_VARIANT, Variant
from tests.support.builders import (
    TINY_ARCHITECTURES,
    assert_samples_match_reference,
    build_component,
    create_run_settings,
    create_tiny_hf_model,
    get_tiny_model,
    load_reference,
    read_stored_cells,
    sample_tokens,
)

SMOLLM_HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_RUN_SETTINGS = (
    "decoder.needles=2",
    "decoder.lengths=2",
    "decoder.depths=2",
    "decoder.max_length=40",
    "limit=3",
)
DETECTION_TASK = Needles(needles=2, lengths=1, max_length=60, depths=1)


@dataclass(frozen=True, kw_only=True)
class MaskedOnly(Decoder):
    """Decodes greedily from DeCoRe's q, the model with `heads` masked."""

    heads: tuple

    def branches(self, setup):
        return (Branch((create_head_mask(self.heads, Site.QUERIES, -1),)),)


@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_top_attended_positions_match_transformers(architecture, monkeypatch):
    monkeypatch.setattr(eager_forward, "QUERY_CHUNK_SIZE", 7)
    model = get_tiny_model(architecture)
    tokens = sample_tokens(random.Random(0), 30)
    weights = torch.cat(model.hf_model(torch.tensor([tokens]), output_attentions=True).attentions)
    positions = torch.stack(ForwardTrace(model, tokens).top_attended_positions)
    torch.testing.assert_close(weights.gather(-1, positions[..., None])[..., 0], weights.amax(-1))


@pytest.fixture(scope="module")
def smollm_session(tmp_path_factory):
    checkpoint = inspect_checkpoint(SMOLLM_HUB_ID, ModelSettings(path=SMOLLM_HUB_ID, dtype="float32"), "cpu")
    settings = create_run_settings(out=tmp_path_factory.mktemp("runs"))
    return ModelSession(checkpoint, settings, ScorerManager("cpu"))


def run_detection(session, task):
    store = ModelStore(session.checkpoint, session.settings.out)
    data = StoredFitData(SharedFitState(store, session, task, rows_by_fold=[[]]), fold_index=0)
    return detect_heads(data, task, task.load_splits(None).test)


def generate_needle_samples(session, task, variants):
    """Yield (row, variant, sample) for every row of `task` and each of `variants`."""
    tokenizer = session.inference_runner.get_tokenizer(task)
    rows = task.fill_contexts(task.load_splits(None).test, lambda text: len(tokenizer.encode_plain(text)))
    return session.inference_runner.generate_samples(task, dict.fromkeys(rows, variants), "Needles")


@pytest.mark.slow
def test_detected_ranking_matches_transformers_attention(smollm_session):
    ranking, retrieved_count = run_detection(smollm_session, DETECTION_TASK)
    assert len(DETECTION_TASK.load_splits(None).test) == retrieved_count == 2
    reference, tokenizer = load_reference(SMOLLM_HUB_ID)
    hf_model = reference.hf_model.float()
    head_scores = Counter()
    for row, _, sample in generate_needle_samples(smollm_session, DETECTION_TASK, [BASELINE_VARIANT]):
        prompt = tokenizer.encode(sample["prompt"])
        answer = tokenizer.encode(f" {row.answers[0]}")
        start = next(index for index in range(len(prompt)) if prompt[index : index + len(answer)] == answer)
        tokens = prompt + sample["tokens"]
        weights = torch.cat(hf_model(torch.tensor([tokens]), output_attentions=True).attentions)
        top_positions = weights.argmax(-1).tolist()  # [blocks][heads][queries]
        for block, head, position in product(range(30), range(9), range(len(prompt), len(tokens))):
            top_position = top_positions[block][head][position - 1]
            if start <= top_position < start + len(answer) and tokens[top_position] == tokens[position]:
                head_scores[block, head] += 1 / len(answer)
    assert max(head_scores.values()) > 1
    expected_top_scores = sorted(head_scores.values(), reverse=True)[:20]
    assert [head_scores[head] for head in ranking[:20]] == pytest.approx(expected_top_scores)


@pytest.mark.slow
def test_masking_retrieval_heads_lowers_recall_more_than_masking_random_heads(smollm_session):
    ranking, _ = run_detection(smollm_session, DETECTION_TASK)
    task = Needles(needles=3, lengths=1, max_length=120, depths=2)  # other haystacks, and one more needle
    head_sets = [ranking[:20], *(random.Random(seed).sample(ranking, 20) for seed in range(3))]
    variants = [Variant(Method(), MaskedOnly(heads=tuple(heads))) for heads in head_sets]
    recalls = {variant: [] for variant in variants}
    for _, variant, sample in generate_needle_samples(smollm_session, task, variants):
        recalls[variant].append(sample["scores"]["recall"])
    retrieval_mask_recall, *random_mask_recalls = map(fmean, recalls.values())
    assert retrieval_mask_recall < min(random_mask_recalls) - 0.2


@pytest.mark.parametrize(
    ("name", "depth", "head_count", "first_head", "last_head"),
    [
        ("llama3-8b-instruct", 32, 32, (15, 30), (23, 13)),
        ("meta-llama/Meta-Llama-3-70B-Instruct", 80, 64, (76, 57), (53, 3)),
    ],
)
def test_published_ranking_applies_only_to_matching_model(name, depth, head_count, first_head, last_head):
    decoder = build_component("decoder", "decore_entropy")
    checkpoint = SimpleNamespace(name=name, depth=depth, shape=Shape(depth, head_count, tied=False))
    heads = get_published_ranking(decoder, checkpoint)
    assert (heads[0], heads[-1], len(set(heads))) == (first_head, last_head, 100)
    assert set(heads) <= set(product(range(depth), range(head_count)))
    assert get_published_ranking(replace(decoder, ranking="detected"), checkpoint) is None
    checkpoint.depth = 4
    assert get_published_ranking(decoder, checkpoint) is None


def test_ranking_ignores_trials_that_do_not_retrieve_the_needle():
    trials = [{"recall": 0.5, "scores": [[0, 0, 9.0]]}, {"recall": 0.6, "scores": [[1, 1, 0.5], [0, 1, 0.2]]}]
    assert rank_heads(trials, Shape(2, 2, tied=False)) == ([(1, 1), (0, 1), (0, 0), (1, 0)], 1)


@pytest.mark.slow
def test_detection_is_reused_across_decoders_and_head_counts(tiny_cli, tmp_path):
    assert tiny_cli("decoder=decore_static", *SMALL_RUN_SETTINGS).computed == 2 * 3 + 2 * 3
    assert tiny_cli("decoder=decore_entropy", "decoder.heads=3", *SMALL_RUN_SETTINGS).computed == 3
    cells = read_stored_cells(tmp_path / "runs")
    static_fit = cells["none+decore_static"][0]["fit"]
    entropy_fit = cells["none+decore_entropy"][0]["fit"]
    assert len(static_fit["ids"]) == 6
    assert len(static_fit["learned"]["decoder"]["heads"]) == 8
    assert entropy_fit["learned"]["decoder"]["heads"] == static_fit["learned"]["decoder"]["heads"][:3]
    assert "retrieved none" in static_fit["learned"]["decoder"]["note"]


@pytest.fixture
def amateur_directory(tiny_model_directory, tmp_path):
    """A two-block model in ./amateur, with the tiny model's tokenizer."""
    directory = shutil.copytree(tiny_model_directory, tmp_path / "amateur")
    vocabulary_size = json.loads((directory / "config.json").read_text())["vocab_size"]
    create_tiny_hf_model("llama3", vocab_size=vocabulary_size, num_hidden_layers=2).save_pretrained(directory)
    return directory


@pytest.mark.slow
def test_amateur_decoders_match_reference_and_track_amateur_weights(
    tiny_cli, tiny_model_directory, amateur_directory, tmp_path
):
    decoder_names = "cd_amateur", "decore_entropy_lite"
    settings = (
        f"decoder={','.join(decoder_names)}",
        "model.amateur=./amateur",
        "method=cale_a",
        "method.layer=1",
        *SMALL_RUN_SETTINGS,
    )
    result = tiny_cli(*settings)
    assert result.loads == 2
    assert result.out.count(" amateur=./amateur") == 2
    reference, tokenizer = load_reference(tiny_model_directory)
    reference.amateur, _ = load_reference(amateur_directory)
    method = build_component("method", "cale_a", layer=1)
    for decoder_name in decoder_names:
        record, samples = read_stored_cells(tmp_path / "runs")[f"cale_a+{decoder_name}"]
        decoder = build_component("decoder", decoder_name)
        if record["fit"]:
            decoder = replace(decoder, masked=tuple(map(tuple, record["fit"]["learned"]["decoder"]["heads"])))
            assert len(decoder.masked) == 4  # half of the amateur's heads
        assert_samples_match_reference(samples, reference, tokenizer, method, decoder)
    assert tiny_cli(*settings).loads == 0
    shutil.copytree(tiny_model_directory, amateur_directory, dirs_exist_ok=True)
    assert tiny_cli(*settings).computed == 6 + 2 * 3  # the detection trials, and both decoders' test rows


def test_amateur_with_permuted_vocabulary_is_rejected(tiny_cli, amateur_directory):
    tokenizer_path = amateur_directory / "tokenizer.json"
    tokenizer_config = json.loads(tokenizer_path.read_text())
    vocabulary = tokenizer_config["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    tokenizer_path.write_text(json.dumps(tokenizer_config))
    result = tiny_cli("decoder=cd_amateur", "decoder.amateur=./amateur", "limit=1", status=2)
    assert "different vocabularies" in result.err
    assert result.computed == 0
