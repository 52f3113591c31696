"""Early Exit, a baseline of the CaLE paper (Yuan et al., arXiv 2504.15630)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cale_bench.engine.edits import Edit
from cale_bench.methods.base import LayerMethod

if TYPE_CHECKING:
    from cale_bench.engine.model import Model


@dataclass(frozen=True, kw_only=True)
class EarlyExit(LayerMethod):
    """logits = unembed(final_norm(h_l)) at every position, where h_l is the output of block l = `layer`.

    Later blocks are skipped. The model's logit soft-cap, if it has one, still applies.
    """

    cache_id = "EarlyExit"

    @property
    def exit(self) -> int | None:
        return self.layer if isinstance(self.layer, int) else None

    def edit(self, model: Model) -> Edit:
        return Edit(exit=self.block)
