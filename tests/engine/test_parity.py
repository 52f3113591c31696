"""Parity of the engine with the slow reference, in float32 unless a test specifies another dtype.

A pair is (prompt, no-context prompt), a cell is (method, decoder), and a budget is Engine's keywords.
"""

import random
from functools import cache
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from cale_bench.decoders.base import Setup
from cale_bench.engine.checkpoint import inspect_checkpoint
from cale_bench.engine.engine import Engine
from cale_bench.engine.jobs import Job, Stream
from cale_bench.engine.layers.optimized import install_optimized_layers
from cale_bench.engine.loading.loader import load_model
from cale_bench.engine.model import Model
from cale_bench.models.settings import ModelSettings
from cale_bench.runner.variant import Variant
from tests.support.builders import (
    DEPTH,
    TINY_ARCHITECTURES,
    build_component,
    create_fitted_decore,
    create_fitted_ircan,
    create_fitted_iti,
    create_job_from_branches,
    create_prompt_pairs,
    create_tiny_hf_model,
    filter_supported_methods,
    get_tiny_model,
    sample_tokens,
)
from tests.support.reference import ReferenceModel

MAX_NEW_TOKENS = 5
EOS_TOKEN_IDS = frozenset({11, 40, 63, 82})
DEEP_MODEL_DEPTH = 8  # so that DoLa has several candidate layers
PROMPT_PAIRS = create_prompt_pairs()

GREEDY = build_component("decoder", "greedy")
CAD = build_component("decoder", "cad")
DECODERS = [GREEDY, build_component("decoder", "cd"), CAD, build_component("decoder", "coiecd")]

DCO_SETTINGS = {"beta": 3, "tau": 0.2, "start": 1, "end": 3}
NO_METHOD = build_component("method", "none")
CALE_A = build_component("method", "cale_a", layer=1)
CALE_R = build_component("method", "cale_r", layer=0, span=2)
EARLY_EXIT = build_component("method", "early_exit", layer=2)
DCO = build_component("method", "dco", **DCO_SETTINGS)
METHODS = [NO_METHOD, CALE_A, CALE_R, EARLY_EXIT, DCO]

LAST_TOKEN_CALE_A = build_component("method", "cale_a", layer=1, positions="last")
LAST_TOKEN_CALE_R = build_component("method", "cale_r", layer=1, span=9, positions="last")
METHOD_VARIANTS = [
    LAST_TOKEN_CALE_A,
    build_component("method", "cale_a", layer=DEPTH - 1),
    LAST_TOKEN_CALE_R,
    build_component("method", "cale_r", layer=2),
    build_component("method", "early_exit", layer=0),
    build_component("method", "dco", **DCO_SETTINGS, form="literal"),
    build_component("method", "dco", **DCO_SETTINGS, constant=0.3),
    build_component(
        "method", "dco", **DCO_SETTINGS | {"start": 0, "end": DEPTH}, anchor="plain", std="population"
    ),
]
BUDGETS = [
    {},
    {"batch_tokens": 1},
    {"batch_tokens": 7, "kv_bytes": 2**16},
    {"batch_tokens": 64, "kv_bytes": 1},
]


def create_amateur_hf_model():
    """Its depth and head_dim differ from every main model's, so that confusing the two raises an error."""
    return create_tiny_hf_model("llama3", num_hidden_layers=2, head_dim=4)


@cache
def get_amateur_and_reference():
    return Model(create_amateur_hf_model()), ReferenceModel(create_amateur_hf_model())


@cache
def get_model_and_reference(architecture, depth=DEPTH):
    """Return a model with optimized layers, as a run loads it, and a reference with the same weights."""
    model = Model(create_tiny_hf_model(architecture, num_hidden_layers=depth))
    install_optimized_layers(model)
    _, amateur_reference = get_amateur_and_reference()
    return model, ReferenceModel(
        create_tiny_hf_model(architecture, num_hidden_layers=depth), amateur_reference
    )


def run_rows(model, rows, budget):
    """Run rows of (pair, method, decoder, job options), and return the finished jobs in the same order."""
    amateur, _ = get_amateur_and_reference()

    @cache
    def get_edit(method):
        return method.edit(model)

    @cache
    def get_branches(method, decoder, is_scoring):
        return decoder.branches(Setup(get_edit(method), model.shape, is_scoring, amateur))

    def create_job(pair, method, decoder, options):
        branches = get_branches(method, decoder, "continuation" in options)
        return create_job_from_branches(pair, branches, decoder, **options)

    job_rows = [[create_job(*request) for request in row] for row in rows]
    engine = Engine(model, **budget)
    engine.add_model(amateur)
    finished_jobs = list(engine.run(job_rows))
    assert len(finished_jobs) == len(set(finished_jobs)) == sum(map(len, rows))
    return [job for row in job_rows for job in row]


def run_grid(model, pairs, cells, budget=None, **options):
    """Return (pair, method, decoder, finished job) for every pair and cell."""
    jobs = run_rows(model, [[(pair, *cell, options) for cell in cells] for pair in pairs], budget or {})
    return [(pair, *cell, job) for (pair, cell), job in zip(product(pairs, cells), jobs, strict=True)]


def assert_reference_scores(model, reference, pairs, cells, budget, tolerance=2e-3):
    """Score three continuations for every pair and cell, and compare the scores with the reference's."""
    continuations = [(7, 11, 9), (7, 11, 30), (8,)]
    job_options = [{"continuation": continuation, "eos": EOS_TOKEN_IDS} for continuation in continuations]
    rows = [[(pair, *cell, options) for cell, options in product(cells, job_options)] for pair in pairs]
    jobs = run_rows(model, rows, budget)
    for (pair, cell, continuation), job in zip(product(pairs, cells, continuations), jobs, strict=True):
        expected = reference.score_continuation(*pair, *cell, continuation)
        assert sum(job.scores) == pytest.approx(expected, abs=tolerance), cell


def assert_reference_tokens(reference, results, max_new_tokens, eos=frozenset()):
    """Compare the `results` of `run_grid` with the tokens that the reference generates."""
    for pair, method, decoder, job in results:
        expected = reference.generate_tokens(*pair, method, decoder, max_new_tokens, eos)
        assert job.tokens == expected, (method, decoder, pair)
        assert job.stop == ("length" if len(job.tokens) == max_new_tokens else "eos")


def assert_generation_matches(model, reference, pairs, cells, budget, max_new_tokens, eos=frozenset()):
    """Generate for every pair and cell, compare with the reference, and return the tokens of each job."""
    results = run_grid(model, pairs, cells, budget, max_new_tokens=max_new_tokens, eos=eos)
    assert_reference_tokens(reference, results, max_new_tokens, eos)
    return [job.tokens for *_, job in results]


def create_baseline_components(model):
    """Return lists of the papers' baseline methods, baseline decoders, and non-default decoder variants."""
    methods, decoders, decoder_variants = _build_baseline_components(model)
    return list(methods), list(decoders), list(decoder_variants)


@cache
def _build_baseline_components(model):
    methods = [
        create_fitted_ircan(),
        create_fitted_iti(model),
        *(build_component("method", "cale_a", layer=1, site=site) for site in ("attention", "mlp")),
    ]
    decoders = [
        *(
            build_component("decoder", name)
            for name in ("adacad", "dola_low", "dola_high", "ad", "cd_amateur")
        ),
        *(create_fitted_decore(name) for name in ("decore_static", "decore_entropy", "decore_entropy_lite")),
    ]
    decoder_variants = [
        build_component("decoder", "adacad", floor=0.3, edit_contrast=False),
        build_component("decoder", "dola_high", plausibility=0.5),
        build_component("decoder", "ad", choices="renormalised", layer=model.depth - 1),
        build_component("decoder", "cd_amateur", weight=1, plausibility=0.1),
        create_fitted_decore("decore_entropy", mask="output"),
    ]
    return (
        methods,
        [decoder.resolve_defaults(model.shape, "squad") for decoder in decoders],
        [decoder.resolve_defaults(model.shape, "squad") for decoder in decoder_variants],
    )


def is_cell_defined(model, method, decoder):
    if method.get_unsupported_reason(model.shape):
        return False
    variant = Variant(method, decoder)
    return all(variant.get_skipped_block(model.shape, is_scoring) is None for is_scoring in (False, True))


def filter_defined_cells(model, cells):
    return [cell for cell in cells if is_cell_defined(model, *cell)]


def list_cells(model, methods, decoders):
    """Return the product of `decoders` with the `methods` that `model` supports."""
    return list(product(filter_supported_methods(methods, model), decoders))


def sample_prefix_tree_pairs(generator):
    """Return pairs of random prompts, each of which extends a prefix of an earlier prompt."""
    prompts = [sample_tokens(generator, generator.randint(1, 40))]
    for _ in range(7):
        parent = generator.choice(prompts)
        prefix = parent[: generator.randint(1, len(parent))]
        prompts.append(prefix + sample_tokens(generator, generator.choice([0, 1, 9])))
    pairs = [(prompt, generator.choice(prompts)) for prompt in prompts]
    # For equal prompts, all of cd's scores are zero up to rounding.
    return [(prompt, no_context) for prompt, no_context in pairs if prompt != no_context]


def sample_budget(generator):
    return {"batch_tokens": generator.choice([3, 16, 200]), "kv_bytes": 2 ** generator.randint(12, 20)}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_tiny_models_give_distinct_outputs_for_each_cell(architecture):
    model, reference = get_model_and_reference(architecture)
    outputs = {
        cell: tuple(
            tuple(reference.generate_tokens(*pair, *cell, MAX_NEW_TOKENS, EOS_TOKEN_IDS))
            for pair in PROMPT_PAIRS
        )
        for cell in list_cells(model, METHODS, DECODERS)
    }
    assert len(set(outputs.values())) == len(outputs)
    assert len({token for tokens in outputs[NO_METHOD, GREEDY] for token in tokens}) >= 8
    assert any(len(tokens) < MAX_NEW_TOKENS for rows in outputs.values() for tokens in rows)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_single_cell_matches_reference(architecture):
    model, reference = get_model_and_reference(architecture)
    for cell in list_cells(model, METHODS, DECODERS):
        assert_generation_matches(model, reference, PROMPT_PAIRS, [cell], {}, MAX_NEW_TOKENS, EOS_TOKEN_IDS)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
@pytest.mark.parametrize("budget_index", range(len(BUDGETS)))
def test_shuffled_grid_matches_reference_at_any_budget(architecture, budget_index):
    model, reference = get_model_and_reference(architecture)
    budget = BUDGETS[budget_index]
    generator = random.Random(f"{architecture}{budget_index}")
    pairs = generator.sample(PROMPT_PAIRS, len(PROMPT_PAIRS))
    cells = list_cells(model, METHODS, DECODERS)
    # A small budget takes thousands of steps, so each architecture runs a different sample of the cells.
    cells = generator.sample(cells, 7 if budget else len(cells))
    assert_generation_matches(model, reference, pairs, cells, budget, MAX_NEW_TOKENS, EOS_TOKEN_IDS)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
@pytest.mark.parametrize("budget", BUDGETS[::2])
def test_grid_of_method_variants_matches_reference(architecture, budget):
    model, reference = get_model_and_reference(architecture)
    decoders = [CAD, build_component("decoder", "cad", edit_contrast=False)]
    cells = list_cells(model, [NO_METHOD, CALE_A, *METHOD_VARIANTS], decoders)
    assert_generation_matches(model, reference, PROMPT_PAIRS, cells, budget, max_new_tokens=3)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
@pytest.mark.parametrize("budget", BUDGETS[::2])
def test_continuation_scores_match_reference(architecture, budget):
    model, reference = get_model_and_reference(architecture)
    cells = list_cells(model, [*METHODS, LAST_TOKEN_CALE_A, LAST_TOKEN_CALE_R], DECODERS)
    assert_reference_scores(model, reference, PROMPT_PAIRS[:4], cells, budget)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_single_baseline_matches_reference(architecture):
    model, reference = get_model_and_reference(architecture, DEEP_MODEL_DEPTH)
    methods, decoders, decoder_variants = create_baseline_components(model)
    cells = [(method, GREEDY) for method in [NO_METHOD, *methods, create_fitted_iti(model, positions="all")]]
    cells += [(NO_METHOD, decoder) for decoder in decoders + decoder_variants]
    # Tested only without a method: if the residual stream is scaled, the JSD saturates and layers tie.
    cells.append((NO_METHOD, build_component("decoder", "dola_low", divergence="jsd")))
    outputs = []
    for cell in cells:
        outputs.append(
            assert_generation_matches(
                model, reference, PROMPT_PAIRS, [cell], {}, MAX_NEW_TOKENS, EOS_TOKEN_IDS
            )
        )
        assert_reference_scores(model, reference, PROMPT_PAIRS[:2], [cell], {})
    assert outputs[0] not in outputs[1:]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_every_method_with_every_decoder_matches_reference(architecture):
    model, reference = get_model_and_reference(architecture, DEEP_MODEL_DEPTH)
    methods, decoders, _ = create_baseline_components(model)
    early_exit = build_component("method", "early_exit", layer=DEEP_MODEL_DEPTH - 2)
    cells = list_cells(model, [*methods, NO_METHOD, CALE_A, CALE_R, DCO, early_exit], DECODERS + decoders)
    assert_generation_matches(model, reference, PROMPT_PAIRS[:2], cells, {}, max_new_tokens=2)
    assert_reference_scores(model, reference, PROMPT_PAIRS[:1], cells, {})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_baselines_on_a_prefix_tree_match_reference(seed):
    generator = random.Random(seed)
    model, reference = get_model_and_reference(generator.choice(list(TINY_ARCHITECTURES)), DEEP_MODEL_DEPTH)
    methods, decoders, decoder_variants = create_baseline_components(model)
    defined_cells = filter_defined_cells(model, product(METHODS + methods, decoders + decoder_variants))
    cells = generator.sample(defined_cells, 4)
    pairs = sample_prefix_tree_pairs(generator)
    budget = sample_budget(generator)
    if seed % 2:
        assert_reference_scores(model, reference, pairs, cells, budget)
    else:
        assert_generation_matches(model, reference, pairs, cells, budget, max_new_tokens=3, eos=EOS_TOKEN_IDS)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_random_grid_on_a_prefix_tree_matches_reference(seed):
    generator = random.Random(seed)
    model, reference = get_model_and_reference(generator.choice(list(TINY_ARCHITECTURES)))
    pairs = sample_prefix_tree_pairs(generator)
    cells = generator.sample(list_cells(model, METHODS + METHOD_VARIANTS, DECODERS), 4)
    budget = sample_budget(generator)
    assert_generation_matches(model, reference, pairs, cells, budget, max_new_tokens=3, eos=EOS_TOKEN_IDS)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_reference_matches_hf_greedy_generation(architecture):
    hf_model = create_tiny_hf_model(architecture)
    prompt, _ = PROMPT_PAIRS[0]
    hf_output = hf_model.generate(
        torch.tensor([prompt]), max_new_tokens=MAX_NEW_TOKENS, do_sample=False, eos_token_id=None
    )
    actual = ReferenceModel(hf_model).generate_tokens(prompt, (), None, GREEDY, MAX_NEW_TOKENS)
    assert actual == hf_output[0, len(prompt) :].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_run_leaves_the_hf_model_unchanged(architecture):
    model = get_tiny_model(architecture)
    input_ids = torch.tensor([PROMPT_PAIRS[0][0]])
    expected = model.hf_model(input_ids).logits
    methods, decoders, _ = create_baseline_components(model)
    run_grid(model, PROMPT_PAIRS, filter_defined_cells(model, product(METHODS + methods, decoders)))
    assert torch.equal(model.hf_model(input_ids).logits, expected)


def load_pretrained_model(path, dtype):
    return load_model(inspect_checkpoint(path, ModelSettings(path=path, dtype=dtype), "cpu"), "cpu")


def load_pretrained_hf_model(path, dtype, attention="eager"):
    return AutoModelForCausalLM.from_pretrained(path, dtype=dtype, attn_implementation=attention)


def create_demo_pairs(tokenizer, row_count):
    task = build_component("dataset", "demo")
    return [
        (
            tokenizer.encode_plain(task.format_user_turn(row)),
            tokenizer.encode_plain(task.format_user_turn_no_context(row)),
        )
        for row in task.load_splits(None).test[:row_count]
    ]


@pytest.mark.slow
def test_smollm2_matches_reference_in_single_cells_and_in_a_grid():
    path = "HuggingFaceTB/SmolLM2-135M"
    model, tokenizer = load_pretrained_model(path, "float32")
    reference = ReferenceModel(load_pretrained_hf_model(path, torch.float32))
    methods = [build_component("method", name, layer=24) for name in ("cale_a", "cale_r", "early_exit")]
    methods += [NO_METHOD, build_component("method", "dco").resolve_defaults(model.shape, "nq_swap")]
    cells = list(product(methods, DECODERS))
    pairs = create_demo_pairs(tokenizer, 2)
    outputs = assert_generation_matches(model, reference, pairs, cells, {}, max_new_tokens=3)
    assert len(set(map(tuple, outputs))) > 10
    small_budget = {"batch_tokens": 9, "kv_bytes": 2**22}
    assert_generation_matches(model, reference, pairs[::-1], cells[::-1], small_budget, max_new_tokens=3)
    for cell in cells:
        assert_generation_matches(model, reference, pairs, [cell], {}, max_new_tokens=3)


def transpose_conv1d_storage(hf_model):
    """Store Conv1D weights column-major. Row-major is twenty times slower on a CPU that emulates bfloat16."""
    for layer in hf_model.modules():
        if isinstance(layer, Conv1D):
            layer.weight.data = layer.weight.T.contiguous().T


@pytest.mark.slow
@pytest.mark.parametrize("path", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_bfloat16_error_is_no_larger_than_that_of_transformers(path):
    model, tokenizer = load_pretrained_model(path, "bfloat16")
    transpose_conv1d_storage(model.hf_model)
    prompts = [prompt for prompt, _ in create_demo_pairs(tokenizer, 32)]
    engine_log_probs = {}

    def create_recording_job(prompt):
        return Job((Stream(prompt),), lambda log_p: engine_log_probs.setdefault(prompt, log_p))

    def compute_hf_log_probs(dtype):
        hf_model = load_pretrained_hf_model(path, dtype, "sdpa").requires_grad_(False)
        transpose_conv1d_storage(hf_model)
        logits = [
            hf_model(torch.tensor([prompt]), logits_to_keep=1).logits[0, -1].float() for prompt in prompts
        ]
        return torch.stack(logits).log_softmax(-1)

    list(Engine(model).run([[create_recording_job(prompt)] for prompt in prompts]))
    float32_log_probs = compute_hf_log_probs(torch.float32)

    def compute_mean_kl(log_p):
        return float((float32_log_probs.exp() * (float32_log_probs - log_p)).sum(-1).mean())

    engine_error = compute_mean_kl(torch.cat([engine_log_probs[prompt] for prompt in prompts]))
    hf_error = compute_mean_kl(compute_hf_log_probs(torch.bfloat16))
    # Both errors are rounding noise, and vary by tens of percent with the kernels that the CPU supports.
    assert 0 < engine_error < 1.25 * hf_error
