"""Deterministic property-based parity tests over grids, budgets and prompts with common prefixes."""

from itertools import chain

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.engine.test_parity import (
    DECODERS,
    DEEP_MODEL_DEPTH,
    EOS_TOKEN_IDS,
    METHOD_VARIANTS,
    METHODS,
    create_baseline_components,
    get_model_and_reference,
    is_cell_defined,
    run_rows,
)
from tests.support.builders import TINY_ARCHITECTURES, VOCABULARY_SIZE

SCORE_TOLERANCE = 0.01  # under DCO, the float32 reference itself can differ from float64 by 1e-3
DETERMINISTIC_SETTINGS = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
BUDGET_STRATEGY = st.fixed_dictionaries(
    {"batch_tokens": st.integers(1, 200), "kv_bytes": st.integers(0, 20).map(lambda exponent: 2**exponent)}
)


def draw_tokens(min_length, max_length):
    return st.lists(st.integers(3, VOCABULARY_SIZE - 1), min_size=min_length, max_size=max_length).map(tuple)


@st.composite
def draw_prefix_tree(draw, root_strategy, max_count):
    """Draw sequences that each extend a prefix of an earlier one, so that some are equal or nested."""
    sequences = [draw(root_strategy)]
    for _ in range(draw(st.integers(1, max_count - 1))):
        parent = draw(st.sampled_from(sequences))
        prefix_length = len(parent) - draw(st.integers(0, len(parent) - 1))
        sequences.append(parent[:prefix_length] + draw(draw_tokens(0, 6)))
    return sequences


@st.composite
def draw_grid(draw):
    """Draw a model, its reference, and rows that each omit some cells, as the rows of a resumed run do."""
    architecture = draw(st.sampled_from(sorted(TINY_ARCHITECTURES)))
    model, reference = get_model_and_reference(architecture, DEEP_MODEL_DEPTH)
    methods, decoders, decoder_variants = create_baseline_components(model)
    cell_strategy = st.tuples(
        st.sampled_from(METHODS + METHOD_VARIANTS + methods),
        st.sampled_from(DECODERS + decoders + decoder_variants),
    ).filter(lambda cell: is_cell_defined(model, *cell))
    cells = draw(st.lists(cell_strategy, min_size=2, max_size=4))
    prompts = draw(draw_prefix_tree(draw_tokens(8, 30) | draw_tokens(1, 3), max_count=5))
    rows = []
    for prompt in draw(st.permutations(prompts)):
        pair = prompt, draw(st.sampled_from(prompts))
        omitted_count = draw(st.integers(0, len(cells) - 1))
        rows.append([(pair, *cell) for cell in cells[omitted_count:]])
    return model, reference, rows


@pytest.mark.slow
@DETERMINISTIC_SETTINGS
@given(draw_grid(), BUDGET_STRATEGY, st.data())
def test_generated_tokens_match_reference(grid, budget, data):
    model, reference, rows = grid
    request_rows = []
    for row in rows:
        options = {"max_new_tokens": data.draw(st.integers(1, 4)), "eos": EOS_TOKEN_IDS}
        request_rows.append([(*request, options) for request in row])
    jobs = run_rows(model, request_rows, budget)
    for (pair, method, decoder, options), job in zip(chain(*request_rows), jobs, strict=True):
        assert job.stop == ("length" if len(job.tokens) == options["max_new_tokens"] else "eos")
        assert EOS_TOKEN_IDS.isdisjoint(job.tokens)
        candidates_by_step = [[token] for token in job.tokens]
        if job.stop == "eos":
            candidates_by_step.append(sorted(EOS_TOKEN_IDS))
        for step, candidates in enumerate(candidates_by_step):
            scores = reference.compute_token_scores(*pair, tuple(job.tokens[:step]), method, decoder)
            assert scores[candidates].max() >= scores.max() - SCORE_TOLERANCE  # random prompts can cause ties


@pytest.mark.slow
@settings(DETERMINISTIC_SETTINGS, max_examples=20)
@given(draw_grid(), BUDGET_STRATEGY, draw_prefix_tree(draw_tokens(1, 3), max_count=2))
def test_continuation_scores_match_reference(grid, budget, continuations):
    model, reference, rows = grid
    request_rows = [
        [(*request, {"continuation": continuation}) for request in row for continuation in continuations]
        for row in rows
    ]
    jobs = run_rows(model, request_rows, budget)
    for (pair, method, decoder, options), job in zip(chain(*request_rows), jobs, strict=True):
        expected = reference.score_continuation(*pair, method, decoder, options["continuation"])
        assert sum(job.scores) == pytest.approx(expected, abs=SCORE_TOLERANCE)
