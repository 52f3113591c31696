"""The base classes of decoders, and the formulas that several decoders use.

A decoder declares the forward passes that it reads, as branches, and computes a score for every token from
their outputs. p is the model's next-token distribution, and q is the one that a decoder contrasts it with.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

from cale_bench.core.fit import Fittable
from cale_bench.engine.architectures import Shape
from cale_bench.engine.edits import Edit
from cale_bench.engine.jobs import Stream, Summary, Tap, Tokens
from cale_bench.utils.errors import BenchError

if TYPE_CHECKING:
    from torch import Tensor

    from cale_bench.engine.model import Model

# Log-probabilities are clamped to this before `exp`, which is ten times slower where it underflows.
# That is common in the logits of an inner layer.
NEGLIGIBLE = -80.0


@dataclass(frozen=True)
class Setup:
    """The argument of `Decoder.branches`."""

    edit: Edit  # the edit of the cell's method
    shape: Shape
    scoring: bool  # True if given continuations are scored, and False in generation
    amateur: Model | None = None


@dataclass(frozen=True)
class Branch:
    """A forward pass that a decoder reads. It becomes a `Stream` once a row supplies the prompt."""

    edits: tuple[Edit, ...] = ()
    context: bool = True  # False for the prompt without its context
    model: Model | None = None  # None for the main model
    taps: tuple[Tap, ...] = ()
    summary: Summary | None = None

    def create_stream(self, prompt: Tokens, no_context: Tokens) -> Stream:
        return Stream(
            prompt if self.context else no_context,
            edits=self.edits,
            model=self.model,
            taps=self.taps,
            summary=self.summary,
        )


@dataclass(frozen=True, kw_only=True)
class Decoder(Fittable):
    """The base class of decoders, and `decoder=greedy`, which scores a token by ln p.

    The dataclass fields of a subclass are its settings.

    Each scoring method returns [rows, vocabulary]. For each branch in order, its `streams` argument has the
    float32 [rows, vocabulary] log-probabilities, then one tensor for each tap, and then the summary, if any.
    """

    cache_id = "Decoder"
    # Increase this when a change to the class alters outputs, so that stored rows are not reused.
    version: ClassVar[int] = 1
    # Must be True if a branch has `context=False`.
    reads_no_context: ClassVar[bool] = False

    def resolve_defaults(self, shape: Shape, benchmark: str) -> Self:
        """Return a copy with the defaults that depend on the model or on `benchmark`.

        Raise `BenchError` if a setting is invalid for a model of `shape`.
        """
        return self

    def branches(self, setup: Setup) -> tuple[Branch, ...]:
        """Return the forward passes that the scoring methods read."""
        return (Branch((setup.edit,)),)

    def inner_blocks(self, shape: Shape, scoring: bool) -> list[int]:
        """Return the blocks whose outputs the decoder reads. A method must not skip them."""
        return []

    def scores(self, *streams: Tensor) -> Tensor:
        """Return the unnormalised score of every token."""
        return streams[0]

    def generation_scores(self, *streams: Tensor) -> Tensor:
        """Return the scores whose argmax is the next token."""
        return self.scores(*streams)

    def continuation_scores(self, *streams: Tensor) -> Tensor:
        """Return the scores that are summed over the tokens of a given continuation."""
        return self.scores(*streams).log_softmax(-1)


@dataclass(frozen=True, kw_only=True)
class Masked(Decoder):
    """A decoder that generates only tokens with p >= plausibility * max p.

    Given continuations are scored without this mask.
    """

    cache_id = "Masked"

    plausibility: float

    def __post_init__(self) -> None:
        if not 0 <= self.plausibility <= 1:
            raise BenchError(
                f"decoder.plausibility={self.plausibility}, but it must be from 0 (no mask) to 1."
            )

    def generation_scores(self, *streams: Tensor) -> Tensor:
        scores = self.scores(*streams)
        if self.plausibility == 0:
            return scores
        log_p = streams[0]
        threshold = log_p.amax(-1, keepdim=True) + math.log(self.plausibility)
        return scores.masked_fill(log_p < threshold, -math.inf)


def build_branches(decoder: Decoder, setup: Setup) -> tuple[Branch, ...]:
    """Call `decoder.branches` and validate its result."""
    branches = decoder.branches(setup)
    class_name = type(decoder).__name__
    if not isinstance(branches, tuple | list):
        raise BenchError(f"{class_name}.branches must return a tuple of branches.")
    if not decoder.reads_no_context and not all(branch.context for branch in branches):
        raise BenchError(
            f"{class_name} has a branch with context=False. Set `reads_no_context = True` in the class."
        )
    return branches


def extrapolate_log_probs(log_p: Tensor, log_q: Tensor, weight: float | Tensor) -> Tensor:
    """Return (1 + weight) ln p - weight ln q. A tensor `weight` is [rows, 1]."""
    return (1 + weight) * log_p - weight * log_q


def jensen_shannon(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return (KL(p || m) + KL(q || m)) / 2 with m = (p + q) / 2, in nats, over the last dimension."""
    p = log_p.exp()
    q = log_q.clamp(min=NEGLIGIBLE).exp_()
    mixture = (p + q) / 2
    return ((p * log_p + q * log_q) / 2 - mixture.xlogy(mixture)).sum(-1)
