"""Builders of test inputs: tiny models of real architectures, components from their configs, and jobs."""

import json
import random
from copy import deepcopy
from dataclasses import replace
from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from cale_bench.config.cells import CellResolver
from cale_bench.config.composer import Composer
from cale_bench.decoders.base import Setup
from cale_bench.engine.architectures import Shape
from cale_bench.engine.engine import Engine
from cale_bench.engine.jobs import Job, Stream
from cale_bench.engine.model import Model
from tests.support.reference import ReferenceModel

VOCABULARY_SIZE = 97
DEPTH = 4
SHAPE_BY_DEPTH = {depth: Shape(depth, heads=4, tied=False) for depth in range(1, 81)}
BASE_CONFIG = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
# Some test prompts are longer than this, some exceed it during generation, and some stay shorter.
SHORT_ROPE_MAX_LENGTH = 20
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "factor": 12.8,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.2, 1.5],
    "long_factor": [2.0, 4.0, 9.0],
}
GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
}
GEMMA_CONFIG = BASE_CONFIG | {
    "head_dim": 16,
    "query_pre_attn_scalar": 12,
    "sliding_window": 6,
    "tie_word_embeddings": False,
}
# (model_type, config settings). Sliding windows and soft-caps are small, so that short prompts exceed them.
TINY_ARCHITECTURES = {
    "llama2": ("llama", BASE_CONFIG | {"num_key_value_heads": 4, "attention_bias": True}),
    "llama3": ("llama", BASE_CONFIG | {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral", BASE_CONFIG | {"sliding_window": 6}),
    "gemma2": ("gemma2", GEMMA_CONFIG | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0}),
    "qwen2": (
        "qwen2",
        BASE_CONFIG | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2},
    ),
    "qwen3": ("qwen3", BASE_CONFIG | {"head_dim": 16}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}),
    "gemma3": ("gemma3_text", GEMMA_CONFIG | {"sliding_window_pattern": 2, "rope_parameters": GEMMA3_ROPE}),
    "phi3": (
        "phi3",
        BASE_CONFIG
        | {
            "sliding_window": 12,
            "rope_parameters": LONG_ROPE,
            "original_max_position_embeddings": SHORT_ROPE_MAX_LENGTH,
        },
    ),
    "olmo2": ("olmo2", BASE_CONFIG),
    "smollm3": (
        "smollm3",
        BASE_CONFIG
        | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6}
        | {"tie_word_embeddings": False},
    ),
    "gpt_neox": (
        "gpt_neox",
        {"hidden_size": 32, "intermediate_size": 56, "num_attention_heads": 4, "rotary_pct": 0.5},
    ),
}


def filter_supported_methods(methods, model):
    return [method for method in methods if not method.get_unsupported_reason(model.shape)]


def create_tiny_hf_model(name, **overrides):
    """Return a transformers model of `TINY_ARCHITECTURES[name]`, with config `overrides`."""
    model_type, architecture_settings = TINY_ARCHITECTURES[name]
    common_settings = {
        "vocab_size": VOCABULARY_SIZE,
        "num_hidden_layers": DEPTH,
        "max_position_embeddings": 256,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    settings = deepcopy(common_settings | architecture_settings | overrides)
    return create_random_hf_model(AutoConfig.for_model(model_type, **settings))


def create_random_hf_model(config):
    """Return a model with large seeded weights. With the default ones, it repeats a token under any edit."""
    hf_model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    hf_model.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in hf_model.parameters():
        noise = 0.25 * torch.randn(parameter.shape, generator=generator)
        parameter.copy_(noise if parameter.ndim > 1 else parameter + noise)
    return hf_model


@cache
def get_tiny_model(name):
    return Model(create_tiny_hf_model(name))


@cache
def create_resolver():
    return CellResolver(Composer({}))


def resolve_cell(settings):
    (cell,) = create_resolver().resolve_cells({key: str(value) for key, value in settings.items()})
    return cell


def create_run_settings(**settings):
    return resolve_cell({"data_dir": "null"} | settings).root.run


def build_component(group, name, **settings):
    """Return the component that `GROUP=NAME GROUP.KEY=VALUE...` creates on the command line."""
    cell = resolve_cell({group: name} | {f"{group}.{key}": value for key, value in settings.items()})
    return cell.components[group].value


def sample_tokens(generator, count):
    return tuple(generator.randrange(3, VOCABULARY_SIZE) for _ in range(count))


def create_prompt_pairs():
    """Return (prompt, prompt without context) pairs that exercise prefix sharing."""
    generator = random.Random(0)
    prefix, context, *questions = (sample_tokens(generator, count) for count in (4, 15, 3, 5, 2))
    pairs = [(prefix + context + question, prefix + question) for question in questions[:2]]
    return [
        *pairs,  # nested shared prefixes
        pairs[0],  # a duplicate
        (prefix + context, prefix),  # a prefix of another prompt
        (prefix + questions[2], questions[2]),
        ((5,), (6,)),  # a single token
    ]


def create_job_from_branches(prompt_pair, branches, decoder, **options):
    """`options` are fields of `Job`. The job scores a `continuation` if they have one, or else generates."""
    is_scoring = "continuation" in options
    scoring_function = decoder.continuation_scores if is_scoring else decoder.generation_scores
    streams = tuple(branch.create_stream(*prompt_pair) for branch in branches)
    return Job(streams, scoring_function, **options)


def create_job(prompt_pair, edit, decoder, amateur=None, **options):
    setup = Setup(edit, SHAPE_BY_DEPTH[DEPTH], scoring="continuation" in options, amateur=amateur)
    return create_job_from_branches(prompt_pair, decoder.branches(setup), decoder, **options)


def create_fitted_ircan(**settings):
    method = build_component("method", "ircan", **{"neurons": 4, "boost": 7} | settings)
    return replace(method, chosen=((1, 3), (2, 40), (1, 17), (3, 0)))


def create_fitted_iti(model, **settings):
    vectors = 0.1 * torch.randn(3, model.head_dim, generator=torch.Generator().manual_seed(0))
    shifts = zip([(1, 0), (2, 3), (1, 2)], map(tuple, vectors.tolist()), strict=True)
    return replace(build_component("method", "iti", heads=3, **settings), shifts=tuple(shifts))


def create_fitted_decore(name, **settings):
    return replace(build_component("decoder", name, **settings), masked=((0, 1), (1, 3), (1, 0), (0, 2)))


def compute_next_token_log_probs(model, *edits):
    """Return the [vocabulary] log-probabilities after the first test prompt, under `edits`.

    An unedited stream runs in the same batch, so that the hooks receive only part of a batch.
    """
    prompt, _ = create_prompt_pairs()[0]
    outputs = []

    def record_log_probs(log_p):
        outputs.append(log_p)
        return log_p

    def get_log_probs(log_p):
        return log_p

    jobs = [Job((Stream(prompt, edits),), record_log_probs), Job((Stream(prompt),), get_log_probs)]
    list(Engine(model).run([jobs]))
    return outputs[0][0]


def load_reference(directory):
    """Return the slow reference for a saved model, and its transformers tokenizer."""
    hf_model = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")
    return ReferenceModel(hf_model.requires_grad_(False)), AutoTokenizer.from_pretrained(directory)


def assert_samples_match_reference(samples, reference, tokenizer, method, decoder):
    """Assert that `reference` generates the tokens of each sample. `decoder` must read only the prompt."""
    assert any(sample["tokens"] for sample in samples)
    for sample in samples:
        prompt = tuple(tokenizer.encode(sample["prompt"]))
        expected_tokens = reference.generate_tokens(prompt, (), method, decoder, len(sample["tokens"]))
        assert sample["tokens"] == expected_tokens


def assert_greedy_samples(samples, reference, tokenizer, method=None):
    assert_samples_match_reference(
        samples, reference, tokenizer, method, build_component("decoder", "greedy")
    )


def read_stored_cells(store_directory):
    """Return (run record, samples) by "method+decoder". Each such name must occur only once in the store."""
    cells = {}
    for record_path in store_directory.rglob("run.json"):
        record = json.loads(record_path.read_text())
        name = f"{record['method']}+{record['decoder']}"
        assert name not in cells
        sample_lines = record_path.with_name("samples.jsonl").read_text().splitlines()
        cells[name] = record, [json.loads(line) for line in sample_lines]
    return cells
