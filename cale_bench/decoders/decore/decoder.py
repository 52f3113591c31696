"""DeCoRe (Gema et al., arXiv 2410.18860): contrast the model with a copy whose retrieval heads are masked.

    score = (1 + a) ln p - a ln q,  where q is the masked model's distribution

As in the authors' code, the mask starts at the last prompt token in generation, and covers every position
when a continuation is scored.

The paper zeroes a masked head's output. The authors' code zeroes its query, so that the head attends to all
positions equally. The default follows the code, and `mask=output` follows the paper.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Literal, Self

from cale_bench.core.fit import FitData, FitEstimator, FitInputs
from cale_bench.core.fitted_fields import fitted_field
from cale_bench.decoders.amateur import WithAmateur
from cale_bench.decoders.base import Branch, Decoder, Setup, extrapolate_log_probs
from cale_bench.engine.edits import Edit, Site, Unit, create_scaling_hook, group_by_block
from cale_bench.utils.errors import BenchError, require_positive

if TYPE_CHECKING:
    from torch import Tensor

    from cale_bench.engine.checkpoint import Checkpoint


@cache  # streams share work only if they hold the same `Edit` object
def create_head_mask(heads: tuple[Unit, ...], site: Site, start: int) -> Edit:
    """Return an edit that zeroes `heads` at `site`, from position `start` onward."""
    hooks = {
        (site, block): create_scaling_hook(block_heads, 0)
        for block, block_heads in group_by_block(heads).items()
    }
    return Edit(hooks, start=start)


@dataclass(frozen=True, kw_only=True)
class DeCoRe(Decoder):
    """The settings, the fit and the branches that DeCoRe's variants share. See docs/decoders.md."""

    cache_id = "DeCoRe"

    heads: int | None  # the number of heads to mask
    mask: Literal["query", "output"]
    ranking: Literal["auto", "detected"]
    # The size of the needle-in-a-haystack task that detects retrieval heads.
    needles: int
    lengths: int
    max_length: int
    depths: int
    masked: tuple[Unit, ...] = fitted_field(())

    def __post_init__(self) -> None:
        require_positive("decoder", self, "needles", "lengths", "max_length", "depths")
        if self.needles > 3:
            raise BenchError(f"decoder.needles={self.needles}, but there are only 3 needles. Use 1 to 3.")

    # head_selection imports NumPy and the hub client, which composing a config must not load.

    def validate_fit(self, checkpoint: Checkpoint) -> None:
        from cale_bench.decoders.decore.head_selection import resolve_head_count

        resolve_head_count(self, checkpoint)

    def fit(self, data: FitData) -> Self:
        from cale_bench.decoders.decore.head_selection import select_masked_heads

        return select_masked_heads(self, data)

    def estimate_fit(self, estimator: FitEstimator) -> Self:
        from cale_bench.decoders.decore.head_selection import add_detection_cost

        add_detection_cost(self, estimator)
        return replace(self, masked=((0, 0),))

    def _get_mask_edit(self, setup: Setup) -> Edit:
        site = Site.QUERIES if self.mask == "query" else Site.HEADS
        return create_head_mask(self.masked, site, 0 if setup.scoring else -1)

    def branches(self, setup: Setup) -> tuple[Branch, ...]:
        return Branch((setup.edit,)), Branch((self._get_mask_edit(setup), setup.edit))


@dataclass(frozen=True, kw_only=True)
class Static(DeCoRe):
    """`decore_static`: a = `weight`."""

    cache_id = "Static"

    weight: float

    def scores(self, *streams: Tensor) -> Tensor:
        log_p, log_q = streams
        return extrapolate_log_probs(log_p, log_q, self.weight)


@dataclass(frozen=True, kw_only=True)
class Entropy(DeCoRe):
    """`decore_entropy`: a is the entropy of p in nats at each step, neither capped nor normalised."""

    cache_id = "Entropy"

    def scores(self, *streams: Tensor) -> Tensor:
        log_p, log_q = streams
        entropy = -(log_p.exp() * log_p).sum(-1, keepdim=True)
        return extrapolate_log_probs(log_p, log_q, entropy)


@dataclass(frozen=True, kw_only=True)
class EntropyLite(Entropy, WithAmateur):
    """`decore_entropy_lite`: as `Entropy`, but q comes from the amateur with its retrieval heads masked."""

    cache_id = "EntropyLite"

    def get_fit_inputs(self) -> FitInputs:
        return FitInputs(measures_amateur=True)

    def branches(self, setup: Setup) -> tuple[Branch, ...]:
        return Branch((setup.edit,)), Branch((self._get_mask_edit(setup),), model=setup.amateur)
