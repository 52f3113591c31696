"""Decoders that contrast the model with a smaller one. Methods are never applied to this amateur."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cale_bench.core.fitted_fields import fitted_field
from cale_bench.decoders.base import Branch, Decoder, Masked, Setup

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class WithAmateur(Decoder):
    """A decoder that receives a second model as `Setup.amateur`."""

    cache_id = "WithAmateur"

    amateur: str | None  # a model name, Hub id or directory; None for `model.amateur`
    amateur_version: str = fitted_field("")  # identifies the amateur's weights in the cache key


@dataclass(frozen=True, kw_only=True)
class AmateurCD(WithAmateur, Masked):
    """Contrastive decoding (Li et al. 2023): ln p - weight ln q, with q from the amateur on the same prompt.

    The defaults are those of DeCoRe's code: weight=0.5 and no plausibility mask. Standard contrastive
    decoding is weight=1 with plausibility=0.1.
    """

    cache_id = "AmateurCD"

    weight: float

    def branches(self, setup: Setup) -> tuple[Branch, ...]:
        return Branch((setup.edit,)), Branch(model=setup.amateur)

    def scores(self, *streams: Tensor) -> Tensor:
        log_p, log_q = streams
        return log_p - self.weight * log_q
