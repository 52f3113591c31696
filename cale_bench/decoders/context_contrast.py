"""Decoders that contrast p, the next-token distribution with the context, with q, the one without it.

They act at every decoding step, and the selected token is appended to both prompts.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from cale_bench.decoders.base import Branch, Decoder, Masked, Setup, extrapolate_log_probs, jensen_shannon
from cale_bench.engine.architectures import Shape
from cale_bench.utils.errors import BenchError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class ContextContrast(Decoder):
    """A decoder with two branches: the prompt with its context, and the prompt without it."""

    cache_id = "ContextContrast"
    reads_no_context = True

    edit_contrast: bool  # whether the method also applies to the prompt without context

    def branches(self, setup: Setup) -> tuple[Branch, ...]:
        contrast_edits = (setup.edit,) if self.edit_contrast else ()
        return Branch((setup.edit,)), Branch(contrast_edits, context=False)


@dataclass(frozen=True, kw_only=True)
class CD(ContextContrast, Masked):
    """Contrastive decoding as in Appendix G of the CaLE paper (arXiv 2504.15630): ln p - ln q.

    The appendix defines the plausibility mask with q. That is treated as a misprint and p is used, because a
    mask from q would exclude any answer that the model finds only with the context.
    """

    cache_id = "CD"

    def scores(self, *streams: Tensor) -> Tensor:
        log_p, log_q = streams
        return log_p - log_q


@dataclass(frozen=True, kw_only=True)
class CAD(ContextContrast):
    """Context-aware decoding: (1 + weight) ln p - weight ln q, with no plausibility mask.

    The default, weight=0.5, is that of the CaLE paper and of DeCoRe's code.
    """

    cache_id = "CAD"

    weight: float

    def scores(self, *streams: Tensor) -> Tensor:
        log_p, log_q = streams
        return extrapolate_log_probs(log_p, log_q, self.weight)


@dataclass(frozen=True, kw_only=True)
class AdaCAD(ContextContrast):
    """AdaCAD (Wang et al. 2025): CAD with weight = max(JSD(p, q), floor) at each step.

    As in the authors' code, `floor` defaults to 0.3 for summarisation and to 0 otherwise.
    """

    cache_id = "AdaCAD"

    floor: float | None

    def resolve_defaults(self, shape: Shape, benchmark: str) -> Self:
        if self.floor is not None:
            return self
        return replace(self, floor=0.3 if benchmark == "xsum" else 0.0)

    def scores(self, *streams: Tensor) -> Tensor:
        log_p, log_q = streams
        weight = jensen_shannon(log_p, log_q).clamp(min=self.floor)[:, None]
        return extrapolate_log_probs(log_p, log_q, weight)


@dataclass(frozen=True, kw_only=True)
class COIECD(ContextContrast):
    """COIECD, as in the CaLE paper (arXiv 2504.15630) and its authors' code (Stacy027/COIECD).

    With g = ln p - ln q, the score is ln q + weight * g inside the constraint set, and ln p + weight * g
    outside it.

    The authors' code defines the set with an entropy term that cancels out. In the simplified form, a token
    is outside the set if p < ratio * min p, or if p > max p / ratio and at least two tokens meet that
    condition. That code counts such tokens over the whole batch, and this class counts them for each row.
    """

    cache_id = "COIECD"

    weight: float
    ratio: float

    def __post_init__(self) -> None:
        if self.ratio < 1:
            raise BenchError(f"decoder.ratio={self.ratio}, but it must be 1 or more.")

    def scores(self, *streams: Tensor) -> Tensor:
        log_p, log_q = streams
        margin = math.log(self.ratio)
        is_near_max = log_p > log_p.amax(-1, keepdim=True) - margin
        is_near_min = log_p < log_p.amin(-1, keepdim=True) + margin
        is_outside = is_near_min | (is_near_max & (is_near_max.sum(-1, keepdim=True) > 1))
        return log_p.where(is_outside, log_q) + self.weight * (log_p - log_q)
