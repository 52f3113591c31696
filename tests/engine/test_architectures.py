"""Architecture-specific behaviour, and end-to-end runs of the architectures that the papers do not use."""

import json
import random

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from cale_bench.engine.architectures import ARCHITECTURES
from cale_bench.engine.checkpoint import inspect_checkpoint
from cale_bench.engine.edits import Edit, Site
from cale_bench.engine.engine import Engine
from cale_bench.engine.jobs import Job, Stream
from cale_bench.models.settings import ModelSettings
from cale_bench.utils.errors import BenchError
from tests.support.builders import (
    SHORT_ROPE_MAX_LENGTH,
    assert_greedy_samples,
    build_component,
    compute_next_token_log_probs,
    create_random_hf_model,
    create_tiny_hf_model,
    get_tiny_model,
    load_reference,
    read_stored_cells,
    sample_tokens,
)
from tests.support.reference import ReferenceModel
from tests.support.tiny_checkpoints import (
    TOKENIZER_VOCABULARY_SIZE,
    save_checkpoint_with_tokenizer,
    update_json_file,
)

GREEDY = build_component("decoder", "greedy")
CALE_A = build_component("method", "cale_a", layer=1)


def save_tiny_checkpoint(architecture, tokenizer_directory, output_directory):
    hf_model = create_tiny_hf_model(
        architecture, vocab_size=TOKENIZER_VOCABULARY_SIZE, max_position_embeddings=1024
    )
    return save_checkpoint_with_tokenizer(hf_model, tokenizer_directory, output_directory / architecture)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gemma3", "phi3", "olmo2", "smollm3", "gpt_neox"])
def test_checkpoint_supports_dry_run_fitting_and_generation(
    chat_cli, tiny_model_directory, tmp_path, architecture
):
    directory = save_tiny_checkpoint(architecture, tiny_model_directory, tmp_path)
    settings = [f"model={directory}", "dataset=demo", "limit=2", "validation=5", "method=cale_a,ircan,iti"]
    settings += ["method.layer=1", "method.steps=2", "method.neurons=2", "method.boost=3"]
    settings += ["decoder=greedy,decore_static", "decoder.max_length=200"]
    settings += [f"decoder.{key}=1" for key in ("needles", "lengths", "depths")]
    dry_run = chat_cli(*settings, "dry_run=true")
    assert dry_run.loads == 0
    assert "token passes" in dry_run.out

    chat_cli(*settings)
    cells = read_stored_cells(tmp_path / "runs")
    reference, tokenizer = load_reference(directory)
    assert_greedy_samples(cells["none+greedy"][1], reference, tokenizer)
    assert_greedy_samples(cells["cale_a+greedy"][1], reference, tokenizer, CALE_A)
    assert len(cells) >= 7
    assert all(record["complete"] for record, _ in cells.values())


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_config_defaults_match_transformers(model_type):
    hf_config = AutoConfig.for_model(model_type).get_text_config()
    defaults = {"tie_word_embeddings": False} | dict(ARCHITECTURES[model_type].config_defaults)
    assert defaults == {key: getattr(hf_config, key) for key in defaults}


@pytest.mark.slow
def test_multimodal_gemma_matches_its_language_model(tiny_cli, tiny_model_directory, tmp_path):
    text_model = create_tiny_hf_model("gemma3", vocab_size=TOKENIZER_VOCABULARY_SIZE)
    vision_config = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = AutoConfig.for_model(
        "gemma3",
        text_config=text_model.config.to_dict(),
        vision_config=vision_config,
        tie_word_embeddings=False,
    )
    multimodal_model = create_random_hf_model(config)
    multimodal_model.model.language_model.load_state_dict(text_model.model.state_dict())
    multimodal_model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    directory = save_checkpoint_with_tokenizer(
        multimodal_model, tiny_model_directory, tmp_path / "multimodal"
    )
    text_config = json.loads((directory / "config.json").read_text())["text_config"]
    del text_config["max_position_embeddings"]  # Google's checkpoints omit it
    update_json_file(directory / "config.json", text_config=text_config)
    checkpoint = inspect_checkpoint("multimodal", ModelSettings(path=str(directory)), "cpu")
    assert checkpoint.max_sequence_length == 131_072

    settings = f"model={directory}", "method=cale_a", "method.layer=1", "limit=3"
    assert "token passes" in tiny_cli(*settings, "dry_run=true").out
    tiny_cli(*settings)
    _, samples = read_stored_cells(tmp_path / "runs")["cale_a+greedy"]
    assert_greedy_samples(
        samples, ReferenceModel(text_model), AutoTokenizer.from_pretrained(directory), CALE_A
    )


@pytest.mark.slow
def test_dco_is_rejected_or_skipped_without_an_input_norm(tiny_cli, tiny_model_directory, tmp_path):
    model_setting = f"model={save_tiny_checkpoint('olmo2', tiny_model_directory, tmp_path)}"
    single_run = tiny_cli(model_setting, "method=dco", status=2)
    assert "method=dco cannot apply" in single_run.err
    assert "input norm" in single_run.err
    assert single_run.loads == 0

    sweep = tiny_cli(model_setting, "method=dco,cale_a", "method.layer=1", "limit=1")
    assert "method=dco cannot apply" in sweep.out
    assert set(read_stored_cells(tmp_path / "runs")) == {"none+greedy", "cale_a+greedy"}


def test_attention_input_hook_raises_without_an_input_norm():
    model = get_tiny_model("olmo2")
    with pytest.raises(BenchError, match="DCO"):
        build_component("method", "dco", start=1, end=3, anchor="plain").edit(model)
    with pytest.raises(BenchError, match="no input norm"):
        compute_next_token_log_probs(model, Edit({(Site.ATTENTION_INPUT, 1): lambda hidden, state: hidden}))


@pytest.mark.slow
@pytest.mark.parametrize("batch_tokens", [5, 1000])  # a prefix is shared across steps, and within one step
@pytest.mark.parametrize("direction", [1, -1])
def test_longrope_factors_depend_on_each_sequence_length(batch_tokens, direction):
    """The prompts are prefixes of one text: below the limit, above it, or about to cross it."""
    model = get_tiny_model("phi3")
    text = sample_tokens(random.Random(0), 2 * SHORT_ROPE_MAX_LENGTH)
    prompts = [text[: SHORT_ROPE_MAX_LENGTH + offset] for offset in (-9, 1, -2, 0, 9, -1)][::direction]
    generation_jobs = [Job((Stream(prompt),), GREEDY.scores, max_new_tokens=5) for prompt in prompts]
    scoring_jobs = [Job((Stream(prompt),), GREEDY.scores, continuation=(7, 8, 9)) for prompt in prompts]
    list(Engine(model, batch_tokens=batch_tokens).run([job] for job in generation_jobs + scoring_jobs))

    def compute_hf_log_probs(tokens):
        return model.hf_model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    for prompt, job in zip(prompts, generation_jobs, strict=True):
        expected = [float(compute_hf_log_probs((*prompt, *job.tokens[:step]))[-1].max()) for step in range(5)]
        assert job.scores == pytest.approx(expected, abs=1e-4)
    for prompt, job in zip(prompts, scoring_jobs, strict=True):
        expected = compute_hf_log_probs((*prompt, 7, 8))[[-3, -2, -1], [7, 8, 9]].tolist()
        assert job.scores == pytest.approx(expected, abs=1e-4)
