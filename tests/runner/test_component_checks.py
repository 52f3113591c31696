"""The check of user-defined hooks and decoders: what it rejects, what it accepts, and where it runs."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import count

import numpy as np
import pytest
import torch

import cale_bench
from cale_bench import BenchError, Branch, Decoder, Edit, LayerMethod, Method, Setup, Site
from cale_bench.engine.checkpoint import inspect_checkpoint
from cale_bench.engine.engine import Engine
from cale_bench.engine.jobs import Job, Summary, Tap
from cale_bench.engine.layers.optimized import install_optimized_layers
from cale_bench.engine.model import Model
from cale_bench.engine.validation.hook_check import get_activation_shape
from cale_bench.engine.validation.random_state import serialize_random_state
from cale_bench.engine.validation.real_inputs import RealInputs
from cale_bench.models.settings import ModelSettings
from cale_bench.runner import component_checks, inference
from cale_bench.runner.component_checks import create_real_inputs
from cale_bench.runner.dry_run.cost_model import CostEstimator
from cale_bench.runner.logit_lens import measure_answer_curves
from cale_bench.runner.variant import GREEDY_DECODER, Variant
from tests.engine.test_multi_gpu import SUFFICIENT_FREE_BYTES, SingleDeviceMethod, create_multi_gpu_models
from tests.engine.test_parity import DECODERS, METHOD_VARIANTS, METHODS, create_baseline_components
from tests.support.builders import (
    DEPTH,
    TINY_ARCHITECTURES,
    VOCABULARY_SIZE,
    build_component,
    compute_next_token_log_probs,
    create_run_settings,
    create_tiny_hf_model,
    filter_supported_methods,
    sample_tokens,
)
from tests.support.simulated_gpus import simulate_gpus

WIDTH = 32
# A fragment of the error message for each `Dependency`.
OTHER_ROWS_ERROR = "depends on the other"
ROW_INDEX_ERROR = "depends on its index"
ROW_COUNT_ERROR = "depends on the number"
CALL_ERROR = "two calls on the same input"
BUILD_ERROR = "two instances with the same settings"
SEQUENCES = [sample_tokens(random.Random(length), length) for length in (9, 5, 6)]


@cache
def load_model(dtype=torch.float32, architecture="llama3"):
    model = Model(create_tiny_hf_model(architecture).to(dtype))
    install_optimized_layers(model)
    return model


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def model(request):
    return load_model(request.param)


@pytest.fixture(autouse=True)
def skipped_check_guard(caplog):
    """A check that was skipped with a warning must not count as one that passed."""
    yield
    assert not [record for record in caplog.get_records("call") if "was not checked" in record.getMessage()]


@dataclass(frozen=True, kw_only=True)
class CustomMethod(Method):
    create_edit: Callable

    def edit(self, model):
        return self.create_edit(model)


@dataclass(frozen=True, kw_only=True)
class CustomDecoder(Decoder):
    reads_no_context = True
    function: Callable

    def branches(self, setup):
        return Branch((setup.edit,)), Branch((setup.edit,), context=False)

    def scores(self, *streams):
        return self.function(*streams)


@dataclass(frozen=True, kw_only=True)
class SingleBranchDecoder(CustomDecoder):
    branch: Branch

    def branches(self, setup):
        return (self.branch,)


@cache
def get_real_inputs(model):
    return RealInputs(SEQUENCES)


def check_method(method, model):
    return component_checks.check_method(method, model, get_real_inputs(model))


def check_hook(hook, model, site=Site.BLOCK_OUTPUT):
    return check_method(CustomMethod(create_edit=lambda _: Edit({(site, 1): lambda x, _: hook(x)})), model)


def check_scores(decoder, model, scoring):
    setup = Setup(Edit(), model.shape, scoring, model)
    return component_checks.check_decoder(decoder, setup, model, get_real_inputs(model))


def create_seeded_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def scale_rows(values, index, factor=1.05):
    result = values.clone()
    result[index] *= factor
    return result


def compute_confidence(log_p):
    return log_p.amax(-1, keepdim=True).exp()


INVALID_HOOKS = {
    "weak mean": (lambda x: x + 0.001 * x.mean(0), OTHER_ROWS_ERROR),
    "normalized mean": (lambda x: x + 0.05 * x.mean(0) / x.mean(0).norm(), OTHER_ROWS_ERROR),
    "std": (lambda x: x / (1 + x.std()), OTHER_ROWS_ERROR),
    "max": (lambda x: x.clamp(max=0.9 * x.max()), OTHER_ROWS_ERROR),
    "norm": (lambda x: x / x.norm(), OTHER_ROWS_ERROR),
    "softmax": (lambda x: x * (1 + 0.1 * x.softmax(0)), OTHER_ROWS_ERROR),
    "cumsum": (lambda x: x + 0.05 * x.cumsum(0), OTHER_ROWS_ERROR),
    "roll": (lambda x: x + 0.05 * x.roll(1, 0), OTHER_ROWS_ERROR),
    "batch gate": (lambda x: 2 * x if x.abs().max() > 50 else x, OTHER_ROWS_ERROR),
    "gated mean": (
        lambda x: torch.where(x.norm(dim=-1, keepdim=True) > 20, x - x.mean(0), x),
        OTHER_ROWS_ERROR,
    ),
    "last token": (lambda x: scale_rows(x, -1), ROW_INDEX_ERROR),
    "first token": (lambda x: scale_rows(x, 0), ROW_INDEX_ERROR),
    "all but the first": (lambda x: scale_rows(x, slice(1, None)), ROW_INDEX_ERROR),
    "late tokens": (lambda x: scale_rows(x, slice(100, None)), ROW_COUNT_ERROR),
    "decode only": (lambda x: 1.05 * x if len(x) == 1 else x, ROW_COUNT_ERROR),
    "count": (lambda x: x + 1 / len(x), ROW_COUNT_ERROR),
    "third token": (lambda x: x + 0 * x[2], "fails with a batch size of 1"),
    "noise": (lambda x: x + 1e-3 * torch.randn_like(x), CALL_ERROR),
    "noise below the tolerance": (lambda x: x + 1e-6 * torch.rand_like(x) * (x.abs() < 1e-3), CALL_ERROR),
    "numpy": (lambda x: x + np.random.default_rng().normal(), CALL_ERROR),
    "rare": (lambda x: 2 * x if random.random() < 0.05 else x, CALL_ERROR),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INVALID_HOOKS)
def test_invalid_hook_is_rejected(model, name):
    hook, reason = INVALID_HOOKS[name]
    with pytest.raises(
        BenchError, match=f"CustomMethod.edit: the hook at Site.BLOCK_OUTPUT, block 1 .*{reason}"
    ) as error:
        check_hook(hook, model)
    assert len(str(error.value).splitlines()) == 2


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_synthetic_activations_have_the_real_shapes(architecture):
    model = load_model(architecture=architecture)
    for site in set(Site) - ({Site.ATTENTION_INPUT} if architecture == "olmo2" else set()):
        shapes = set()

        def center_tokens(x, shapes=shapes):
            shapes.add((x.shape[1:], x.dtype))
            return x - x.mean(0)

        compute_next_token_log_probs(
            model, Edit({(site, 1): lambda x, _, center_tokens=center_tokens: center_tokens(x)})
        )
        with pytest.raises(BenchError, match=f"{site.name}, block 1 mixes tokens"):
            check_hook(center_tokens, model, site)
        assert len(shapes) == 1


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_real_inputs_match_the_engine_activations(architecture):
    model = load_model(architecture=architecture)
    tokens = SEQUENCES[0]
    real_inputs = RealInputs([tokens])
    sites = set(Site) - ({Site.ATTENTION_INPUT} if architecture == "olmo2" else set())
    points = [(Site.BLOCK_OUTPUT, -1), *((site, 1) for site in sites)]
    arguments = []

    def record_arguments(*streams):
        arguments.extend(streams)
        return streams[0]

    stream = Branch(taps=tuple(Tap(*point) for point in points)).create_stream(tokens, ())
    list(Engine(model).run([[Job((stream,), record_arguments)]]))
    actual = [real_inputs.compute_log_probabilities(model, [0])]
    for point in points:
        activations = real_inputs.get_activations(model, *point)
        assert activations.shape == (len(tokens), *get_activation_shape(model, *point))
        actual.append(activations[:1])
    torch.testing.assert_close(actual, arguments, atol=1e-3, rtol=1e-3)


def match_rows(values, targets):
    """Return whether each row is nearly parallel to a row of `targets`, which no synthetic row is."""
    values, targets = (part.float() - part.float().mean(-1, keepdim=True) for part in (values, targets))
    return torch.cosine_similarity(values[:, None], targets, dim=-1).amax(-1) > 0.9


def center_rows(values, mask):
    result = values.clone()
    result[mask] -= values[mask].mean(0)
    return result


GATED_VIOLATIONS = {
    "any": (lambda x, mask: x.roll(1, -1) if mask.any() else x, OTHER_ROWS_ERROR),
    "mean": (lambda x, mask: x.roll(1, -1) if mask.float().mean() > 0.9 else x, OTHER_ROWS_ERROR),
    "masked mean": (center_rows, OTHER_ROWS_ERROR),
    "noise": (lambda x, mask: x + mask[:, None] * torch.randn_like(x), CALL_ERROR),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GATED_VIOLATIONS)
def test_hook_violation_on_real_activations_only_is_rejected(model, name):
    function, reason = GATED_VIOLATIONS[name]
    targets = get_real_inputs(model).get_activations(model, Site.BLOCK_OUTPUT, 1)[4:6]
    with pytest.raises(BenchError, match=reason):
        check_hook(lambda x: function(x, match_rows(x, targets)), model)


@pytest.mark.slow
@pytest.mark.parametrize("name", GATED_VIOLATIONS)
def test_decoder_violation_on_real_log_probabilities_only_is_rejected(model, name):
    function, reason = GATED_VIOLATIONS[name]
    real_inputs = get_real_inputs(model)
    targets = real_inputs.compute_log_probabilities(model, real_inputs.select_prediction_rows(model)[4:6])
    with pytest.raises(BenchError, match=reason):
        check_scores(
            CustomDecoder(function=lambda p, q: function(p, match_rows(p, targets))), model, scoring=False
        )


def test_per_token_gate_on_real_activations_is_accepted(model):
    targets = get_real_inputs(model).get_activations(model, Site.BLOCK_OUTPUT, 1)[4:6]
    assert check_hook(lambda x: x + match_rows(x, targets)[:, None], model) is None


def test_activations_are_captured_once_for_each_site(record_calls):
    model = load_model()
    real_inputs = RealInputs(SEQUENCES)
    capture_calls = record_calls(RealInputs, "_capture_activations")
    for layer in range(1, DEPTH):
        component_checks.check_method(CenteringMethod(layer=layer, weight=0), model, real_inputs)
    assert len(capture_calls) == 1


def create_counter_edit(model):
    calls = count()
    return Edit({(Site.HEADS, 1): lambda x, _: x * (1 + (next(calls) > 20))})


def create_first_batch_edit(model):
    means = {}
    return Edit({(Site.HEADS, 1): lambda x, _: x - means.setdefault("first", x.mean(0))})


def create_state_edit(model):
    def store_state(x, state):
        state["mean"] = x.mean(0).expand_as(x)
        return x

    return Edit(
        {(Site.MLP_UPDATE, 2): lambda x, state: x + state["mean"], (Site.BLOCK_OUTPUT, -1): store_state}
    )


def create_random_vector_edit(model):
    vector = 0.01 * torch.randn(WIDTH)
    return Edit({(Site.BLOCK_OUTPUT, 1): lambda x, _: x + vector})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_edit", "reason"),
    [
        (create_counter_edit, CALL_ERROR),
        (create_first_batch_edit, CALL_ERROR),
        (create_state_edit, "(?s)MLP_UPDATE, block 2 mixes tokens.*`state`"),
        (create_random_vector_edit, BUILD_ERROR),
        (lambda model: Edit(exit=random.randrange(DEPTH)), BUILD_ERROR),
    ],
)
def test_invalid_edit_is_rejected_in_a_method_and_in_a_branch(model, create_edit, reason):
    @dataclass(frozen=True, kw_only=True)
    class EditingDecoder(Decoder):
        def branches(self, setup):
            return (Branch((setup.edit, create_edit(model))),)

    with pytest.raises(BenchError, match=reason):
        check_method(CustomMethod(create_edit=create_edit), model)
    with pytest.raises(BenchError, match=reason) as error:
        check_scores(EditingDecoder(), model, scoring=False)
    assert str(error.value).startswith("EditingDecoder.branches")


def project_large_tokens(x, weight):
    result = x.clone()
    mask = x.norm(dim=-1) > 5
    result[mask] = x[mask] @ weight
    return result


def apply_sparse_autoencoder(x, weight):
    codes = x @ weight
    return codes.masked_fill(codes < codes.topk(16).values[:, -1:], 0) @ weight.T


def apply_masked_softmax(x, weight):
    return (x @ weight).masked_fill(x < 0, -math.inf).softmax(-1)


def add_rounding_error(x, weight):
    """Simulate a kernel whose last bit depends on the batch size, followed by a threshold."""
    error = create_seeded_tensor(len(x) + 1, WIDTH, len(x))[1:, :, -1].sign() * torch.finfo(x.dtype).eps / 4
    codes = ((x.float() @ weight.float()) * (1 + error)).to(x.dtype)
    return codes * (codes >= codes.topk(8).values[:, -1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: x @ weight @ weight.T - x,
        lambda x, weight: (x @ weight).sin(),
        lambda x, weight: (x.bfloat16() @ weight.bfloat16()).tanh(),
        lambda x, weight: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True),
        lambda x, weight: x.log(),
        lambda x, weight: x.mul_(2),
        project_large_tokens,
        apply_sparse_autoencoder,
        apply_masked_softmax,
        add_rounding_error,
    ],
)
def test_correct_hook_is_accepted(model, function):
    get_weight = cache(lambda dtype: create_seeded_tensor(WIDTH, WIDTH).to(dtype))
    assert check_hook(lambda x: function(x, get_weight(x.dtype)), model) is None


def test_global_random_state_is_restored(model):
    def create_edit(model):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        return create_random_vector_edit(model)

    random_state = serialize_random_state()
    check_method(CustomMethod(create_edit=create_edit), model)
    with pytest.raises(BenchError, match=CALL_ERROR):
        check_hook(torch.rand_like, model)
    assert serialize_random_state() == random_state


@pytest.mark.slow
def test_unused_random_numbers_are_accepted(model):
    assert check_hook(lambda x: x + 0 * torch.rand_like(x), model) is None


def test_hook_that_rejects_synthetic_input_is_checked_on_real_input(model):
    def validate_input(x):
        assert x.abs().max() < 500
        return x

    assert check_hook(validate_input, model) is None
    with pytest.raises(BenchError, match=OTHER_ROWS_ERROR):
        check_hook(lambda x: validate_input(x) - x.mean(0), model)


def test_hook_that_rejects_every_input_is_skipped_with_a_warning(caplog):
    check_hook(lambda x: torch.linalg.cholesky(-torch.eye(2)), load_model())
    assert "CustomMethod.edit was not checked" in caplog.text
    caplog.clear()


def test_in_place_hook_has_the_same_effect_on_full_and_partial_batches():
    def store_state(x, state):
        state["stored"] = x
        return x

    def compute_scores(scale, *other_streams):
        hooks = {(Site.BLOCK_OUTPUT, 0): store_state, (Site.ATTENTION_INPUT, 1): scale}
        streams = [Branch((Edit(hooks),)).create_stream((5, 6, 7), ()), *other_streams]
        jobs = [Job((stream,), GREEDY_DECODER.scores, continuation=(8,)) for stream in streams]
        list(Engine(load_model()).run([jobs]))
        return jobs[0].scores

    expected = pytest.approx(compute_scores(lambda x, state: x + 3 * state["stored"]), abs=1e-4)
    for other_streams in (), (Branch().create_stream((9, 10), ()),):
        assert compute_scores(lambda x, state: x.add_(state["stored"].mul_(3)), *other_streams) == expected


def sample_token(log_p, log_q):
    return torch.zeros_like(log_p).scatter(-1, torch.multinomial(log_p.exp(), 1), 1)


def boost_one_token(log_p, log_q):
    return log_p + (torch.arange(VOCABULARY_SIZE) == 2) * compute_confidence(log_p).mean()


STEPS = count()
INVALID_SCORES = {
    "sampling": (sample_token, CALL_ERROR),
    "noise": (lambda p, q: p + 1e-3 * torch.randn_like(p), CALL_ERROR),
    "noise below the tolerance": (lambda p, q: p + 1e-6 * torch.rand_like(p), CALL_ERROR),
    "gated noise": (lambda p, q: p + (compute_confidence(p) > 0.99) * torch.randn_like(p), CALL_ERROR),
    "counter": (lambda p, q: p - 0.1 * next(STEPS) * q, CALL_ERROR),
    "weak mean": (lambda p, q: p - 0.01 * p.mean(0), OTHER_ROWS_ERROR),
    "weak weight": (lambda p, q: p + (0.5 + 0.05 * compute_confidence(p).mean()) * (p - q), OTHER_ROWS_ERROR),
    "batch gate": (lambda p, q: 2 * p - q if p.max().exp() < 0.5 else p, OTHER_ROWS_ERROR),
    "batch mask": (
        lambda p, q: (p - q).masked_fill(p < p.max() + math.log(0.1), -math.inf),
        OTHER_ROWS_ERROR,
    ),
    "gated mean": (lambda p, q: torch.where(compute_confidence(p) > 0.9, p - q.mean(0), p), OTHER_ROWS_ERROR),
    "one token": (boost_one_token, OTHER_ROWS_ERROR),
    "masked row": (lambda p, q: p.masked_fill(p < p.max() + math.log(0.1), -math.inf), OTHER_ROWS_ERROR),
    "last row": (lambda p, q: p - scale_rows(q, -1, 0), ROW_INDEX_ERROR),
    "count": (lambda p, q: p - q / len(p), ROW_COUNT_ERROR),
}


@pytest.mark.slow
@pytest.mark.parametrize("scoring", [False, True])
@pytest.mark.parametrize("name", INVALID_SCORES)
def test_invalid_scores_are_rejected(name, scoring):
    function, reason = INVALID_SCORES[name]
    with pytest.raises(BenchError, match=f"CustomDecoder.scores .*{reason}"):
        check_scores(CustomDecoder(function=function), load_model(), scoring)


@pytest.mark.parametrize("scoring", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda p, q: p - p.max(),
        lambda p, q: p.sub_(q),
        lambda p, q: p + (compute_confidence(p) < 0.5) * (p - q),
        lambda p, q: (p - q).masked_fill(p < p.topk(5).values[:, -1:], -math.inf),
        lambda p, q: p + q.exp() @ create_seeded_tensor(VOCABULARY_SIZE, VOCABULARY_SIZE),
    ],
)
def test_correct_scores_are_accepted(function, scoring):
    assert check_scores(CustomDecoder(function=function), load_model(), scoring) is None


def test_batch_wide_temperature_is_rejected_only_where_it_changes_a_result():
    decoder = CustomDecoder(function=lambda p, q: p / p.std())
    assert check_scores(decoder, load_model(), scoring=False) is None
    with pytest.raises(BenchError, match=OTHER_ROWS_ERROR):
        check_scores(decoder, load_model(), scoring=True)


@pytest.mark.parametrize(("name", "scoring"), [("generation_scores", False), ("continuation_scores", True)])
def test_error_names_the_overridden_function(name, scoring):
    decoder = type("CenteredDecoder", (Decoder,), {name: lambda self, log_p: log_p - log_p.mean(0)})()
    with pytest.raises(BenchError, match=f"CenteredDecoder.{name} mixes rows"):
        check_scores(decoder, load_model(), scoring)


@pytest.mark.parametrize("scoring", [False, True])
def test_taps_and_summaries_are_checked(model, scoring):
    def check_branch(function, **options):
        return check_scores(SingleBranchDecoder(function=function, branch=Branch(**options)), model, scoring)

    tap = Tap(Site.BLOCK_OUTPUT, 1, lambda model, x: model.unembed(x))
    assert check_branch(torch.sub, taps=(tap,)) is None
    with pytest.raises(BenchError, match=OTHER_ROWS_ERROR):
        check_branch(lambda p, logits: p - 0.05 * logits.mean(0), taps=(tap,))
    with pytest.raises(BenchError, match=OTHER_ROWS_ERROR):
        check_branch(torch.sub, taps=(replace(tap, view=lambda model, x: model.unembed(x / x.norm())),))
    with pytest.raises(BenchError, match=CALL_ERROR):
        check_branch(torch.sub, summary=Summary(1, lambda model, x: torch.randn(VOCABULARY_SIZE)))


def create_subclass_instance(component):
    subclass = type("Subclass", (type(component),), {"__module__": __name__})
    return subclass(**{field.name: getattr(component, field.name) for field in fields(component)})


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama3", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_subclasses_of_builtin_components_are_accepted(dtype, architecture):
    model = load_model(dtype, architecture)
    methods, decoders, decoder_variants = create_baseline_components(model)
    native_precision_method = replace(METHODS[-1], precision="native")
    for method in filter_supported_methods(
        [*METHODS, *METHOD_VARIANTS, *methods, native_precision_method], model
    ):
        assert check_method(create_subclass_instance(method), model) is None
    for decoder in DECODERS + decoders + decoder_variants:
        for scoring in False, True:
            assert check_scores(create_subclass_instance(decoder), model, scoring) is None


@pytest.mark.slow
def test_checks_run_on_a_multi_gpu_model(monkeypatch):
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES):
        model, _ = create_multi_gpu_models("llama3")
        assert check_method(SingleDeviceMethod(), model) is None
        decoder = create_subclass_instance(build_component("decoder", "dola_high"))
        assert check_scores(decoder, model, scoring=False) is None
        with pytest.raises(BenchError, match=OTHER_ROWS_ERROR):
            check_method(CustomMethod(create_edit=create_state_edit), model)
        for site in Site:
            assert get_real_inputs(model).get_activations(model, site, DEPTH - 1).device.type == "cpu"


@dataclass(frozen=True, kw_only=True)
class CenteringMethod(LayerMethod):
    weight: float = 0.05

    def edit(self, model):
        return Edit({(Site.BLOCK_OUTPUT, self.block): lambda x, _: x - self.weight * x.mean(0)})


@dataclass(frozen=True, kw_only=True)
class NoisyDecoder(Decoder):
    def scores(self, *streams):
        return streams[0] + torch.randn_like(streams[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "decoder"),
    [
        (CenteringMethod(layer=1), "greedy"),
        (CenteringMethod(layer="supervised"), "greedy"),
        ("none", NoisyDecoder()),
        ("cale_a", NoisyDecoder()),
    ],
)
def test_rejected_run_stores_no_row_or_trial(tiny_model_directory, tmp_path, method, decoder):
    with pytest.raises(BenchError, match=r"CenteringMethod\.edit|NoisyDecoder\.scores"):
        cale_bench.evaluate(tiny_model_directory, "demo", method, decoder, limit=2, out=tmp_path)
    assert not [path for path in tmp_path.rglob("*.jsonl") if path.read_text()]


def create_runner(runner_class, model_directory):
    checkpoint = inspect_checkpoint("tiny", ModelSettings(path=str(model_directory)), "cpu")
    return runner_class(checkpoint, create_run_settings(device="cpu"))


def test_runner_checks_each_user_component_once_and_in_the_logit_lens(tiny_model_directory, record_calls):
    runner = create_runner(inference.InferenceRunner, tiny_model_directory)
    task = build_component("dataset", "demo")
    row = task.load_splits(None).test[0]
    method = CenteringMethod(layer=1, weight=0)
    decoder = create_subclass_instance(GREEDY_DECODER)
    method_calls = record_calls(inference, "check_method")
    decoder_calls = record_calls(inference, "check_decoder")
    variants = [Variant(method, GREEDY_DECODER), Variant(method, decoder), Variant(METHODS[1], decoder)]
    for _ in range(2):
        assert len(list(runner.generate_samples(task, {row: variants}, "Testing"))) == 3
    assert (len(method_calls), len(decoder_calls)) == (1, 1)
    with pytest.raises(BenchError, match=OTHER_ROWS_ERROR):
        next(measure_answer_curves(runner, task, {row: [CenteringMethod(layer=1)]}))


@pytest.mark.parametrize("model_fixture", ["tiny_model_directory", "tiny_chat_model_directory"])
def test_runner_checks_with_the_first_rows_of_the_run(request, model_fixture):
    runner = create_runner(inference.InferenceRunner, request.getfixturevalue(model_fixture))
    task = build_component("dataset", "demo")
    rows = task.load_splits(None).test[:2]
    real_inputs = create_real_inputs(
        task, rows, runner.get_tokenizer(task), runner.checkpoint.max_sequence_length
    )
    targets = real_inputs.get_activations(runner.model, Site.BLOCK_OUTPUT, 1)[:1]
    hooks = {(Site.BLOCK_OUTPUT, 1): lambda x, _: x + match_rows(x, targets).any()}
    variant = Variant(CustomMethod(create_edit=lambda _: Edit(hooks)), GREEDY_DECODER)
    with pytest.raises(BenchError, match=OTHER_ROWS_ERROR):
        next(runner.generate_samples(task, {row: [variant] for row in rows}, "Testing"))


def test_dry_run_checks_nothing(tiny_model_directory):
    estimator = create_runner(CostEstimator, tiny_model_directory)
    task = build_component("dataset", "demo")
    work = {task.load_splits(None).test[0]: [Variant(CenteringMethod(layer=1), NoisyDecoder())]}
    list(estimator.generate_samples(task, work, title=""))
    assert estimator.token_passes > 0
