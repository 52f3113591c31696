"""DoLa (Chuang et al. 2024), as implemented in DeCoRe's code (arXiv 2410.18860).

    score = ln p - ln q

At each step, q is the distribution of the premature layer: the candidate layer that is furthest from p.
Candidate layers are unembedded without the final norm, and there is no repetition penalty.

The authors' code reverses the arguments of each KL term in the Jensen-Shannon divergence. That is the
default here, and `divergence=jsd` follows the paper.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

from cale_bench.decoders.base import NEGLIGIBLE, Branch, Masked, Setup, jensen_shannon
from cale_bench.engine.architectures import Shape
from cale_bench.engine.edits import Site
from cale_bench.engine.jobs import Tap

if TYPE_CHECKING:
    from torch import Tensor

    from cale_bench.engine.model import Model

MAX_CANDIDATE_RANGE = 20  # in generation, the candidates lie in a range of at most this many layers


def unembed_without_norm(model: Model, hidden: Tensor) -> Tensor:
    return model.unembed(hidden)


def compute_reversed_divergence(p: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return (KL(m || p) + KL(m || q)) / 2 with m = (p + q) / 2, over the last dimension."""
    mixture = log_q.clamp(min=NEGLIGIBLE).exp_().lerp_(p, 0.5)
    return mixture.log().sub_(log_q, alpha=0.5).sub_(log_p, alpha=0.5).mul_(mixture).sum(-1)


@dataclass(frozen=True, kw_only=True)
class DoLa(Masked):
    """The candidates are every second layer in the lower or the upper `half` of the model."""

    cache_id = "DoLa"

    half: Literal["low", "high"]
    divergence: Literal["reversed", "jsd"]

    def inner_blocks(self, shape: Shape, scoring: bool) -> list[int]:
        """The authors count the embedding as layer 0, so their layer j is the output of block j - 1."""
        depth = shape.depth
        is_capped = depth > 2 * MAX_CANDIDATE_RANGE and not scoring
        if self.half == "high":
            start = depth - MAX_CANDIDATE_RANGE if is_capped else depth // 2
            end = depth
        else:
            # With tied embeddings, layer 0 only predicts its own input token.
            start = min(2, depth - 1) if shape.tied and not scoring else 0
            end = max(start + 1, MAX_CANDIDATE_RANGE if is_capped else depth // 2)
        return [layer - 1 for layer in range(start, end, 2)]

    def branches(self, setup: Setup) -> tuple[Branch, ...]:
        blocks = self.inner_blocks(setup.shape, setup.scoring)
        taps = tuple(Tap(Site.BLOCK_OUTPUT, block, unembed_without_norm) for block in blocks)
        return (Branch((setup.edit,), taps=taps),)

    def scores(self, *streams: Tensor) -> Tensor:
        import torch

        log_p, *candidate_logits = streams  # each [rows, vocabulary]
        compute_divergence = (
            jensen_shannon if self.divergence == "jsd" else partial(compute_reversed_divergence, log_p.exp())
        )
        divergences = [
            compute_divergence(log_p, logits.float().log_softmax(-1)) for logits in candidate_logits
        ]
        premature_indices = torch.stack(divergences).argmax(0)  # [rows]
        premature_logits = candidate_logits[0]
        for index, logits in enumerate(candidate_logits[1:], start=1):
            premature_logits = logits.where(premature_indices[:, None] == index, premature_logits)
        return log_p - premature_logits.float().log_softmax(-1)
