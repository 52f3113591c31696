"""Rejects a user-defined method or decoder that is non-deterministic or batch-dependent. Imports torch."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from cale_bench.decoders.base import Decoder, Setup, build_branches
from cale_bench.engine.model import Model
from cale_bench.engine.tokenization.tokenizer import Tokenizer
from cale_bench.engine.validation.hook_check import HookCheck
from cale_bench.engine.validation.invariance import Dependency, InvarianceCheck, Violation, find_violation
from cale_bench.engine.validation.random_state import preserve_random_state
from cale_bench.engine.validation.real_inputs import RealInputs
from cale_bench.engine.validation.scoring_check import ScoringCheck
from cale_bench.methods.base import Method, build_edit
from cale_bench.tasks.base import Row, Task
from cale_bench.utils.errors import BenchError, summarize_error
from cale_bench.versioning.sources import is_built_in

# A longer prompt is reduced to its prefix (the attention sink) and its suffix (the question), in tokens.
PROMPT_PREFIX_LENGTH = 8
PROMPT_SUFFIX_LENGTH = 56
MAX_CONTEXT_CHARACTERS = 1000
MAX_ANSWER_CHARACTERS = 60

# A reason and a fix. `unit` is what the first dimension counts: tokens in a hook, rows in a decoder.
VIOLATION_MESSAGES = {
    Dependency.CALL: (
        "is not deterministic: two calls on the same input returned different results",
        "Do not draw random numbers or keep state between calls.",
    ),
    Dependency.BUILD: (
        "is not deterministic: two instances with the same settings returned different results",
        "Seed random constants, as in torch.randn(size, generator=torch.Generator().manual_seed(0)).",
    ),
    Dependency.OTHER_ROWS: (
        "mixes {unit}s: the result for one {unit} depends on the other {unit}s in the batch",
        "Reduce within each {unit} (dim=-1, keepdim=True), never over dimension 0 or the whole tensor.",
    ),
    Dependency.ROW_INDEX: (
        "mixes {unit}s: the result for a {unit} depends on its index in the batch",
        "Do not index dimension 0, which holds {unit}s of many prompts.",
    ),
    Dependency.ROW_COUNT: (
        "mixes {unit}s: the result for a {unit} depends on the number of {unit}s in the batch",
        "Do not use the size of dimension 0, or reduce over it.",
    ),
}


def is_builtin_component(component: object) -> bool:
    return is_built_in(type(component).__module__)


def create_real_inputs(
    task: Task, rows: Sequence[Row], tokenizer: Tokenizer, max_sequence_length: int
) -> RealInputs:
    """Encode each row's shortened prompt and first answer. The answer's positions represent decode steps."""
    suffix_length = min(PROMPT_SUFFIX_LENGTH, max_sequence_length - PROMPT_PREFIX_LENGTH)
    sequences = []
    for row in rows:
        conversation = task.build_conversation(replace(row, context=row.context[:MAX_CONTEXT_CHARACTERS]))
        answer = next(iter(row.choices or row.answers), "")[:MAX_ANSWER_CHARACTERS]
        tokens = tokenizer.encode(conversation, answer or None)
        sequences.append(tokens[:PROMPT_PREFIX_LENGTH] + tokens[PROMPT_PREFIX_LENGTH:][-suffix_length:])
    return RealInputs(sequences)


def check_method(method: Method, model: Model, real_inputs: RealInputs) -> None:
    """Raise BenchError if `method.edit` is not deterministic, or one of its hooks mixes tokens."""

    def build_check() -> HookCheck:
        return HookCheck([(build_edit(_copy_component(method), model), model)], real_inputs)

    _check_hooks(f"{type(method).__name__}.edit", build_check)


def check_decoder(decoder: Decoder, setup: Setup, model: Model, real_inputs: RealInputs) -> None:
    """Check the edits that `decoder.branches` adds, and the scoring function that `setup.scoring` selects."""
    function_name = "continuation_scores" if setup.scoring else "generation_scores"

    def build_hook_check() -> HookCheck:
        branches = build_branches(_copy_component(decoder), setup)
        edits = [(edit, branch.model or model) for branch in branches for edit in branch.edits]
        decoder_edits = [pair for pair in dict.fromkeys(edits) if pair != (setup.edit, model)]
        return HookCheck(decoder_edits, real_inputs)

    def build_scoring_check() -> ScoringCheck:
        instance = _copy_component(decoder)
        streams = [branch.create_stream((0,), (0,)) for branch in build_branches(instance, setup)]
        scoring_function = getattr(instance, function_name)
        return ScoringCheck(scoring_function, streams, model, real_inputs, ranking_only=not setup.scoring)

    class_name = type(decoder).__name__
    _check_hooks(f"{class_name}.branches", build_hook_check)
    is_inherited = is_built_in(getattr(decoder, function_name).__module__)
    name = f"{class_name}.{'scores' if is_inherited else function_name}"
    if violation := _run_check(name, build_scoring_check):
        raise BenchError(_format_violation(name, violation, "row"))


def _check_hooks(factory_name: str, build_check: Callable[[], HookCheck]) -> None:
    violation = _run_check(factory_name, build_check)
    if violation is None:
        return
    if violation.dependency is Dependency.BUILD:
        raise BenchError(_format_violation(factory_name, violation, "token"))
    with preserve_random_state():
        hook_points = build_check().hook_points
    name = f"{factory_name}: a hook"
    if violation.function_index < len(hook_points):  # a random factory may return fewer hooks this time
        _, site, block = hook_points[violation.function_index]
        name = f"{factory_name}: the hook at Site.{site.name}, block {block}"
    message = _format_violation(name, violation, "token")
    if violation.dependency is Dependency.ROW_INDEX:
        message += " To edit from the last prompt token onward, use Edit(hooks, start=-1)."
    elif violation.function_index > 0:
        message += " This also applies to what earlier hooks put in `state`."
    raise BenchError(message)


def _run_check(name: str, build_check: Callable[[], InvarianceCheck]) -> Violation | None:
    try:
        with preserve_random_state():
            return find_violation(build_check)
    except BenchError:
        raise
    except Exception as error:
        # Correct code may reject perturbed or unedited inputs. Incorrect code raises again in the run.
        logging.getLogger(__name__).warning(
            "%s was not checked for determinism or batch independence: it raised %s on test input (%s).",
            name,
            type(error).__name__,
            summarize_error(error),
        )
        return None


def _copy_component[Component: (Method, Decoder)](component: Component) -> Component:
    """Return a new instance with the same fields, as another process would create it."""
    try:
        return replace(component)
    except TypeError:  # it has a custom __init__
        return component


def _format_violation(name: str, violation: Violation, unit: str) -> str:
    reason, fix = (text.format(unit=unit) for text in VIOLATION_MESSAGES[violation.dependency])
    if violation.error:
        reason = f"fails {violation.error.rstrip('.')}"
    return f"{name} {reason}.\n{fix}"
