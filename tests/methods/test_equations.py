"""Worked examples of each equation, and the identities that follow from the definitions."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from cale_bench.decoders.activation import ContextEntropyAccumulator
from cale_bench.decoders.base import jensen_shannon
from cale_bench.decoders.dola import compute_reversed_divergence
from cale_bench.engine.architectures import Shape
from cale_bench.engine.edits import Edit, Site
from cale_bench.engine.engine import Engine
from cale_bench.engine.model import Model
from cale_bench.runner.logit_lens import compute_kl_divergence
from tests.support.builders import (
    DEPTH,
    SHAPE_BY_DEPTH,
    TINY_ARCHITECTURES,
    build_component,
    compute_next_token_log_probs,
    create_fitted_decore,
    create_fitted_ircan,
    create_fitted_iti,
    create_job,
    create_prompt_pairs,
    create_tiny_hf_model,
    get_tiny_model,
)

P = (0.5, 0.3, 0.16, 0.04)
Q = (0.7, 0.1, 0.19, 0.01)


def create_log_probs(*distributions):
    return torch.tensor(distributions).log()


LOG_P = create_log_probs(P)
LOG_Q = create_log_probs(Q)


@pytest.mark.parametrize(
    ("name", "expected_scores", "expected_token_1_score"),
    [
        ("greedy", [-0.6931, -1.2040, -1.8326, -3.2189], -1.2040),
        ("cd", [-0.3365, 1.0986, -0.1719, -math.inf], -1.0481),
        ("cad", [-0.8614, -0.6547, -1.9185, -2.5257], -0.8108),
        ("decore_static", [-0.8614, -0.6547, -1.9185, -2.5257], -0.8108),
        ("adacad", [-0.7066, -1.1600, -1.8395, -3.1634], -1.1680),
        ("cd_amateur", [-0.5148, -0.0527, -1.0022, -0.9163], -0.8914),
        ("decore_entropy", [-1.0733, 0.0372, -2.0267, -1.6527], -0.4953),
        ("decore_entropy_lite", [-1.0733, 0.0372, -2.0267, -1.6527], -0.4953),
        ("dola_low", [-0.3365, 1.0986, -0.1719, -math.inf], -1.0481),
    ],
)
def test_decoder_scores_match_worked_example(name, expected_scores, expected_token_1_score):
    decoder = build_component("decoder", name).resolve_defaults(SHAPE_BY_DEPTH[DEPTH], "squad")
    generation_scores = decoder.generation_scores(LOG_P, LOG_Q)
    assert generation_scores[0].tolist() == pytest.approx(expected_scores, abs=1e-4)
    continuation_scores = decoder.continuation_scores(LOG_P, LOG_Q)
    assert float(continuation_scores[0, 1]) == pytest.approx(expected_token_1_score, abs=1e-4)


def test_adacad_has_weight_floor_on_xsum():
    decoder = build_component("decoder", "adacad").resolve_defaults(SHAPE_BY_DEPTH[DEPTH], "xsum")
    torch.testing.assert_close(decoder.scores(LOG_P, LOG_Q), 1.3 * LOG_P - 0.3 * LOG_Q)


def test_divergences_match_worked_example():
    reversed_divergence = compute_reversed_divergence(torch.tensor([P]), LOG_P, LOG_Q)
    assert float(reversed_divergence) == pytest.approx(0.0434, abs=1e-4)
    assert float(jensen_shannon(LOG_P, LOG_Q)) == pytest.approx(0.0400, abs=1e-4)
    assert float(compute_kl_divergence(LOG_P, LOG_Q)) == pytest.approx(0.1893, abs=1e-4)


def test_dola_selects_premature_layer_per_row():
    log_p = create_log_probs(P, P)
    candidate_logits = create_log_probs(P, Q), create_log_probs(Q, P)
    scores = build_component("decoder", "dola_high").scores(log_p, *candidate_logits)
    torch.testing.assert_close(scores, log_p - create_log_probs(Q, Q))


@pytest.mark.parametrize(
    ("name", "depth", "tied", "scoring", "expected_layers"),
    [
        ("dola_low", 32, False, False, range(0, 16, 2)),
        ("dola_low", 32, True, False, range(2, 16, 2)),
        ("dola_low", 32, True, True, range(0, 16, 2)),
        ("dola_high", 32, True, False, range(16, 32, 2)),
        ("dola_low", 80, False, False, range(0, 20, 2)),
        ("dola_high", 80, False, False, range(60, 80, 2)),
        ("dola_low", 80, False, True, range(0, 40, 2)),
        ("dola_high", 80, False, True, range(40, 80, 2)),
        ("ad", 80, False, False, [24]),
        ("ad", 12, False, True, [9]),
    ],
)
def test_inner_blocks_match_authors_layers(name, depth, tied, scoring, expected_layers):
    shape = Shape(depth, heads=4, tied=tied)
    blocks = build_component("decoder", name).resolve_defaults(shape, "squad").inner_blocks(shape, scoring)
    assert [block + 1 for block in blocks] == list(expected_layers)


def test_activation_decoding_matches_worked_example():
    logits = torch.tensor([[0.0, 4, 0, 9], [0, 0, 0, 0], [0, 0, 1, 0]])
    entropy = ContextEntropyAccumulator()(SimpleNamespace(unembed=torch.clone), logits)[None]
    assert entropy[0].tolist() == pytest.approx([1.0986, 0.1773, 0.9753, 0.0025], abs=1e-4)
    decoder = build_component("decoder", "ad")
    expected = [-1.2425, -1.2926, -2.3202, -math.inf]
    assert decoder.generation_scores(LOG_P, entropy)[0].tolist() == pytest.approx(expected, abs=1e-4)
    assert float(decoder.continuation_scores(LOG_P, entropy)[0, 1]) == pytest.approx(-1.2926, abs=1e-4)


def test_activation_decoding_unembeds_in_chunks_and_reuses_shared_prefix():
    chunk_sizes = []

    def unembed_chunk(hidden):
        chunk_sizes.append(len(hidden))
        return hidden.clone()

    model = SimpleNamespace(unembed=unembed_chunk)
    accumulator = ContextEntropyAccumulator()
    generator = torch.Generator().manual_seed(0)
    prefix = 9 * torch.randn(1000, 30, generator=generator)
    for _ in range(10):
        logits = torch.cat([prefix, 9 * torch.randn(7, 30, generator=generator)])
        expected = -(logits.double().softmax(0) * logits.double().log_softmax(0)).sum(0)
        torch.testing.assert_close(accumulator(model, logits), expected.float(), atol=1e-4, rtol=0)
    assert max(chunk_sizes) <= 64
    assert sum(chunk_sizes) == 2 * 1000 + 10 * 7  # the prefix's length is known only at the second sequence


def test_coiecd_counts_top_tokens_per_row():
    log_p = create_log_probs((0.5, 0.3, 0.11, 0.08, 0.01), (0.7, 0.15, 0.08, 0.06, 0.01))
    log_q = create_log_probs((0.7, 0.1, 0.005, 0.19, 0.005), (0.9, 0.01, 0.04, 0.045, 0.005))
    expected = [[-1.0296, -0.1054, -2.2073, -2.5257, -3.9120], [-0.3567, -1.8971, -2.5257, -2.8134, -3.9120]]
    scores = build_component("decoder", "coiecd").generation_scores(log_p, log_q)
    torch.testing.assert_close(scores, torch.tensor(expected), atol=1e-4, rtol=0)
    assert build_component("decoder", "cad", weight=1).generation_scores(log_p, log_q)[0].argmax() == 2


def create_dco_hooks(weight, head_count, **overrides):
    """Return DCO's hooks for block 0 of a fake model whose output projection is `weight`."""
    method = build_component("method", "dco", **{"beta": 2, "tau": 1, "start": 0, "end": 1} | overrides)
    model = SimpleNamespace(
        heads=head_count, shape=SHAPE_BY_DEPTH[DEPTH], get_projection_weight=lambda block: weight
    )
    return method.edit(model).hooks


@pytest.mark.parametrize("form", ["gram", "literal"])
@pytest.mark.parametrize(
    ("settings", "expected_gates", "expected_output"),
    [
        ({}, [0.9917, 0.8808, 0.7454, 0.5370], [8, 6.6980]),
        ({"std": "population"}, None, [8, 6.4425]),
        ({"tau": 1000}, [1, 1, 1, 1], [8, 9]),
        ({"constant": 0.5}, [0.5] * 4, [8, 4.5]),
    ],
)
def test_dco_matches_worked_example(form, settings, expected_gates, expected_output):
    weight = torch.tensor([[1.0, 4, 3, 0], [0, 3, 4, 2]])  # every a_i is 1, so column i is o_i
    hooks = create_dco_hooks(weight, head_count=4, form=form, **settings)
    state = {}
    hooks[Site.ATTENTION_INPUT, 0](torch.tensor([[7.0, 0]]), state)
    damped_heads = hooks[Site.HEADS, 0](torch.ones(1, 4, 1), state).flatten(1)
    output = hooks[Site.ATTENTION_OUTPUT, 0](damped_heads @ weight.T, state)
    assert output[0].tolist() == pytest.approx(expected_output, abs=1e-4)
    if expected_gates:
        assert damped_heads[0].tolist() == pytest.approx(expected_gates, abs=1e-4)


def test_dco_gate_is_accurate_in_bfloat16_only_with_float32_precision():
    generator = torch.Generator().manual_seed(0)
    heads, anchor, weight = (
        torch.randn(shape, generator=generator).bfloat16()
        for shape in [(64, 16, 64), (64, 1024), (1024, 1024)]
    )

    def compute_gates(dtype, **settings):
        hooks = create_dco_hooks(weight.to(dtype), head_count=16, **settings)
        damped_heads = hooks[Site.HEADS, 0](heads.to(dtype), {"anchor": anchor.to(dtype)})
        return damped_heads.norm(dim=-1) / heads.float().norm(dim=-1)

    expected = compute_gates(torch.float32, form="literal")
    assert (compute_gates(torch.bfloat16) - expected).abs().max() < 0.01
    assert (compute_gates(torch.bfloat16, precision="native", form="literal") - expected).abs().max() > 0.1


@pytest.mark.parametrize(
    ("depth", "dataset", "expected"),
    [
        (32, "nq_swap", (3.5, 1, 10, 30)),
        (80, "nq_swap", (3.5, 1, 25, 75)),
        (12, "nq_swap", (3.5, 1, 4, 11)),
        (32, "squad", (2, 1, 15, 25)),
        (80, "squad", (2, 1, 38, 62)),
    ],
)
def test_dco_defaults_depend_on_dataset_and_depth(depth, dataset, expected):
    method = build_component("method", "dco").resolve_defaults(SHAPE_BY_DEPTH[depth], dataset)
    assert (method.beta, method.tau, method.start, method.end) == expected


def compute_method_log_probs(model, method_name, **settings):
    return compute_next_token_log_probs(model, build_component("method", method_name, **settings).edit(model))


def create_recording_edit(site, block, activations):
    """Return an edit that appends its input at `site` of `block` to `activations`."""

    def record_activation(activation, state):
        activations.append(activation)
        return activation

    return Edit({(site, block): record_activation})


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_method_matches_baseline_only_with_identity_settings(architecture):
    model = get_tiny_model(architecture)
    baseline = compute_method_log_probs(model, "none")
    # (method, settings that are the identity, settings that are not)
    cases = [
        ("cale_a", {"layer": 1, "alpha": 1}, {"layer": 1}),
        ("cale_a", {"layer": 1, "alpha": 1, "site": "attention"}, {"layer": 1, "site": "attention"}),
        ("cale_a", {"layer": 1, "alpha": 1, "site": "mlp"}, {"layer": 1, "site": "mlp"}),
        ("cale_a", {"layer": DEPTH - 1}, {"layer": DEPTH - 2}),
        ("cale_r", {"layer": 1, "span": 0}, {"layer": 1}),
        ("early_exit", {"layer": DEPTH - 1}, {"layer": 1}),
    ]
    if model.shape.has_input_norm:
        dco_settings = {"beta": 2, "start": 0, "end": DEPTH}
        cases.append(("dco", dco_settings | {"tau": 1000}, dco_settings | {"tau": 0}))
    method_pairs = [
        (build_component("method", name, **identity_settings), build_component("method", name, **settings))
        for name, identity_settings, settings in cases
    ]
    method_pairs.append((create_fitted_ircan(boost=1), create_fitted_ircan()))
    method_pairs.append((create_fitted_iti(model, strength=0), create_fitted_iti(model)))
    for identity_method, active_method in method_pairs:
        identity_log_probs = compute_next_token_log_probs(model, identity_method.edit(model))
        torch.testing.assert_close(identity_log_probs, baseline, atol=1e-3, rtol=0)
        assert (compute_next_token_log_probs(model, active_method.edit(model)) - baseline).abs().max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_decoder_matches_greedy_only_with_identity_settings(architecture):
    model = get_tiny_model(architecture)
    amateur = get_tiny_model("qwen2" if architecture == "gpt2" else "gpt2")
    engine = Engine(model)
    engine.add_model(amateur)
    prompt, no_context = create_prompt_pairs()[0]

    def score_continuation(decoder, no_context=no_context):
        decoder = decoder.resolve_defaults(model.shape, "squad")
        job = create_job((prompt, no_context), Edit(), decoder, amateur, continuation=(7, 11, 9))
        list(engine.run([[job]]))
        return job.scores

    greedy_scores = score_continuation(build_component("decoder", "greedy"))
    adacad_scores = score_continuation(build_component("decoder", "adacad"), no_context=prompt)
    assert adacad_scores == pytest.approx(greedy_scores, abs=1e-4)
    for identity_decoder, active_decoder in [
        (build_component("decoder", "ad", weight=0), build_component("decoder", "ad")),
        (build_component("decoder", "cd_amateur", weight=0), build_component("decoder", "cd_amateur")),
        (create_fitted_decore("decore_static", weight=0), create_fitted_decore("decore_static")),
        (replace(create_fitted_decore("decore_entropy"), masked=()), create_fitted_decore("decore_entropy")),
    ]:
        assert score_continuation(identity_decoder) == pytest.approx(greedy_scores, abs=1e-4)
        assert score_continuation(active_decoder) != pytest.approx(greedy_scores, abs=0.05)


@pytest.mark.parametrize("architecture", [name for name in TINY_ARCHITECTURES if name != "olmo2"])
def test_cale_a_does_not_change_next_attention_update(architecture):
    """The next block's input norm cancels the factor. OLMo 2 has no input norm."""
    model = get_tiny_model(architecture)
    updates = []
    recording_edit = create_recording_edit(Site.ATTENTION_UPDATE, 2, updates)
    compute_next_token_log_probs(model, recording_edit)
    compute_next_token_log_probs(
        model, build_component("method", "cale_a", layer=1).edit(model), recording_edit
    )
    torch.testing.assert_close(*updates, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_cale_a_converges_to_early_exit(architecture):
    model = get_tiny_model(architecture)
    early_exit_log_probs = compute_method_log_probs(model, "early_exit", layer=1)
    errors = []
    for alpha in 5, 100, 1e5:
        log_probs = compute_method_log_probs(model, "cale_a", layer=1, alpha=alpha)
        errors.append(float((log_probs - early_exit_log_probs).abs().max()))
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 1e-3


def test_cale_r_equals_cale_a_if_later_updates_are_zero():
    model = Model(create_tiny_hf_model("llama3"))
    for block in model.blocks[1:]:
        block.self_attn.o_proj.weight.zero_()
        block.mlp.down_proj.weight.zero_()
    # The final norm would cancel any factor, so the residual stream is compared before it.
    outputs = []
    recording_edit = create_recording_edit(Site.BLOCK_OUTPUT, DEPTH - 1, outputs)
    for method in (
        build_component("method", "cale_r", layer=0, span=2),
        build_component("method", "cale_a", layer=0, alpha=3),
    ):
        compute_next_token_log_probs(model, method.edit(model), recording_edit)
    torch.testing.assert_close(*outputs)
