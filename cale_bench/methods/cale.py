"""Context-aware Layer Enhancement, or CaLE (Yuan et al., arXiv 2504.15630).

h_l is the residual stream at the output of block l. The paper's equations have no position index, so the
default is to edit every position. `positions=last` edits the last prompt token and the tokens after it.

No code of the authors is known. The paper gives neither `alpha` nor `span`, so their defaults are
assumptions, which docs/reproducing.md lists.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from cale_bench.engine.edits import START_BY_POSITIONS, Edit, Hook, Site, State
from cale_bench.methods.base import LayerMethod
from cale_bench.utils.errors import BenchError

if TYPE_CHECKING:
    from torch import Tensor

    from cale_bench.engine.model import Model

SITE_BY_NAME = {"block": Site.BLOCK_OUTPUT, "attention": Site.ATTENTION_UPDATE, "mlp": Site.MLP_UPDATE}


@dataclass(frozen=True, kw_only=True)
class Amplify(LayerMethod):
    """CaLE-A: h_l <- alpha * h_l. alpha=1 is the identity.

    With `site=attention` or `site=mlp`, only that sub-layer's update is scaled, just before it is added to
    the residual stream. That is the ablation of the paper's Figure 6.
    """

    cache_id = "Amplify"
    assumed_settings = ("alpha",)

    alpha: float
    site: Literal["block", "attention", "mlp"]
    positions: Literal["all", "last"]

    def edit(self, model: Model) -> Edit:
        def amplify_hidden(hidden: Tensor, state: State) -> Tensor:  # [tokens, width]
            return self.alpha * hidden

        hooks = {(SITE_BY_NAME[self.site], self.block): amplify_hidden}
        return Edit(hooks, start=START_BY_POSITIONS[self.positions])


@dataclass(frozen=True, kw_only=True)
class Residual(LayerMethod):
    """CaLE-R: h_k <- h_k + h_l for k = l+1..l+span, stopping at the last block. span=0 is the identity.

    h_k is computed from the edited h_(k-1), so the additions accumulate.
    """

    cache_id = "Residual"
    assumed_settings = ("span",)

    span: int
    positions: Literal["all", "last"]

    def __post_init__(self) -> None:
        if self.span < 0:
            raise BenchError(f"method.span={self.span}, but it is a number of blocks. Use 0 or more.")

    def edit(self, model: Model) -> Edit:
        def save_residual(hidden: Tensor, state: State) -> Tensor:  # [tokens, width]
            state["h_l"] = hidden
            return hidden

        def add_residual(hidden: Tensor, state: State) -> Tensor:
            return hidden + state["h_l"]

        target_blocks = range(self.block + 1, min(self.block + self.span + 1, model.depth))
        hooks: dict[tuple[Site, int], Hook] = {
            (Site.BLOCK_OUTPUT, block): add_residual for block in target_blocks
        }
        hooks[Site.BLOCK_OUTPUT, self.block] = save_residual
        return Edit(hooks, start=START_BY_POSITIONS[self.positions])
