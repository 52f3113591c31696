"""Activation Decoding (Chen et al. 2024), as implemented in DeCoRe's code (arXiv 2410.18860).

    score(v) = ln p(v) - weight * E(v)

Token v has a logit at each prompt position, read from the output of one inner block without the final norm.
E(v) is the entropy of the softmax of those logits over the positions. It is computed once for each prompt.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from cale_bench.decoders.base import NEGLIGIBLE, Branch, Masked, Setup
from cale_bench.engine.architectures import Shape
from cale_bench.engine.jobs import Summary
from cale_bench.utils.errors import BenchError

if TYPE_CHECKING:
    from torch import Tensor

    from cale_bench.engine.model import Model

POSITION_CHUNK_SIZE = 64  # the number of positions whose logits are in memory at once
PAPER_LAYER_BY_DEPTH = {32: 24, 80: 24}  # DeCoRe's values, which count the embedding as layer 0


class SoftmaxSums(NamedTuple):
    """The state of an online softmax over the logits z of the first `position_count` positions.

    Each tensor is [vocabulary].
    """

    position_count: int
    max_logit: Tensor  # max z
    exp_sum: Tensor  # sum exp(z - max z)
    weighted_exp_sum: Tensor  # sum (z - max z) exp(z - max z)

    @property
    def entropy(self) -> Tensor:
        return self.exp_sum.log() - self.weighted_exp_sum / self.exp_sum


def update_softmax_sums(sums: SoftmaxSums | None, logits: Tensor) -> SoftmaxSums:
    """Return `sums` extended by `logits`, which is [positions, vocabulary] and is overwritten."""
    max_logit = logits.amax(0) if sums is None else logits.amax(0).maximum(sums.max_logit)
    exponentials = logits.sub_(max_logit).clamp_(min=NEGLIGIBLE).exp()
    exp_sum = exponentials.sum(0)
    weighted_exp_sum = exponentials.mul_(logits).sum(0)
    if sums is None:
        return SoftmaxSums(len(logits), max_logit, exp_sum, weighted_exp_sum)
    shift = sums.max_logit - max_logit  # rebases the previous sums on the new maximum
    weighted_exp_sum += shift.exp() * (sums.weighted_exp_sum + shift * sums.exp_sum)
    return SoftmaxSums(
        position_count=sums.position_count + len(logits),
        max_logit=max_logit,
        exp_sum=exp_sum + shift.exp() * sums.exp_sum,
        weighted_exp_sum=weighted_exp_sum,
    )


class ContextEntropyAccumulator:
    """Computes E for one sequence at a time, and reuses the sums of a shared prefix.

    Sequences arrive in sorted order, so it caches the sums at the positions where recent sequences diverged.
    """

    def __init__(self) -> None:
        self.previous_hidden: Tensor | None = None
        self.prefix_sums: list[SoftmaxSums] = []  # of prefixes of `previous_hidden`, shortest first

    def __call__(self, model: Model, hidden: Tensor) -> Tensor:
        """Return E, [vocabulary], from a block's output `hidden`, [positions, width]."""
        shared_length = self._get_shared_prefix_length(hidden)
        self.previous_hidden = hidden
        self.prefix_sums = [sums for sums in self.prefix_sums if sums.position_count <= shared_length]
        self._extend_prefix_sums(model, hidden, end=shared_length)
        self._extend_prefix_sums(model, hidden, end=len(hidden))
        return self.prefix_sums[-1].entropy

    def _get_shared_prefix_length(self, hidden: Tensor) -> int:
        if self.previous_hidden is None:
            return 0
        length = min(len(hidden), len(self.previous_hidden))
        is_equal = (hidden[:length] == self.previous_hidden[:length]).all(-1)
        return int(is_equal.cumprod(0).sum())

    def _extend_prefix_sums(self, model: Model, hidden: Tensor, end: int) -> None:
        """Cache the sums of `hidden[:end]`, continuing from the longest cached prefix."""
        sums = self.prefix_sums[-1] if self.prefix_sums else None
        start = 0 if sums is None else sums.position_count
        if start >= end:
            return
        for chunk in hidden[start:end].split(POSITION_CHUNK_SIZE):
            sums = update_softmax_sums(sums, model.unembed(chunk).float())
        assert sums is not None
        self.prefix_sums.append(sums)


@dataclass(frozen=True, kw_only=True)
class ActivationDecoding(Masked):
    """Scores a token by ln p - weight * E, with E read from the output of block `layer`.

    `choices` applies to given continuations. With `authors`, E also covers the continuation's positions and
    the scores are not renormalised, which penalises long choices. With `renormalised`, E covers only the
    prompt, and continuations are scored as by the other decoders.
    """

    cache_id = "ActivationDecoding"

    weight: float
    layer: int | None
    choices: Literal["authors", "renormalised"]

    def resolve_defaults(self, shape: Shape, benchmark: str) -> Self:
        default_layer = PAPER_LAYER_BY_DEPTH.get(shape.depth, round(0.75 * shape.depth)) - 1
        layer = default_layer if self.layer is None else self.layer
        if not 0 <= layer < shape.depth:
            raise BenchError(f"decoder.layer={layer}, but this model has layers 0-{shape.depth - 1}.")
        return replace(self, layer=layer)

    def inner_blocks(self, shape: Shape, scoring: bool) -> list[int]:
        assert self.layer is not None
        return [self.layer]

    def branches(self, setup: Setup) -> tuple[Branch, ...]:
        (block,) = self.inner_blocks(setup.shape, setup.scoring)
        summary = Summary(block, ContextEntropyAccumulator(), with_continuation=self.choices == "authors")
        return (Branch((setup.edit,), summary=summary),)

    def scores(self, *streams: Tensor) -> Tensor:
        log_p, entropy = streams
        return log_p - self.weight * entropy

    def continuation_scores(self, *streams: Tensor) -> Tensor:
        if self.choices == "authors":
            return self.scores(*streams)
        return super().continuation_scores(*streams)
