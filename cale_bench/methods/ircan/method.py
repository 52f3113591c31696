"""IRCAN (Shi et al. 2024): amplify the MLP neurons through which the context raises the answer's probability.

    x_j <- boost * x_j,  for each selected neuron j, where x is the input of a block's down-projection

It acts at every position, which is equivalent to the authors' scaling of the down-projection's columns. The
neurons are selected by integrated gradients: see `attribution` and `neuron_selection`.

Where the authors' code differs from the paper, this follows the paper. That code weights the integration
steps unequally, computes attributions on test rows too, and tokenises the answer without its leading space.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from cale_bench.core.fit import FitCost, FitData, FitEstimator, FitInputs
from cale_bench.core.fitted_fields import fitted_field
from cale_bench.engine.edits import Edit, Site, Unit, create_scaling_hook, group_by_block
from cale_bench.methods.base import Method
from cale_bench.methods.ircan.neuron_selection import rank_neurons
from cale_bench.utils.errors import require_positive

if TYPE_CHECKING:
    from cale_bench.engine.model import Model

# "full" is the authors' grid.
SEARCH_GRIDS: dict[str, dict[str, tuple[Any, ...]]] = {
    "coarse": {"neurons": (2, 4, 8, 16), "boost": (2.0, 3.0, 5.0, 7.0, 10.0, 15.0, 20.0)},
    "full": {"neurons": tuple(range(1, 17)), "boost": tuple(map(float, range(2, 21)))},
}


@dataclass(frozen=True, kw_only=True)
class IRCAN(Method):
    """`neurons` and `boost` are searched on validation rows if they are None. See docs/methods.md."""

    cache_id = "IRCAN"
    tunes_per_decoder = True

    neurons: int | None
    boost: float | None
    search: Literal["coarse", "full"]
    steps: int  # of the integration
    examples: int | None  # the number of validation rows to attribute on; None for all
    chosen: tuple[Unit, ...] = fitted_field(())  # the selected neurons

    def __post_init__(self) -> None:
        require_positive("method", self, "neurons", "steps", "examples")

    def get_search_grid(self) -> dict[str, tuple[Any, ...]]:
        grid = SEARCH_GRIDS[self.search]
        return {setting: values for setting, values in grid.items() if getattr(self, setting) is None}

    def get_fit_inputs(self) -> FitInputs:
        return FitInputs(uses_validation_rows=True, requires_contexts=True)

    def fit(self, data: FitData) -> Self:
        rows = [row for row in data.rows if row.context][: self.examples]
        ranking = data.memoize_result(
            (self.steps, self.examples), lambda: rank_neurons(data, rows, self.steps)
        )
        fitted = replace(self, chosen=tuple(ranking[: self.neurons]))
        note = f"{len(fitted.chosen)} neurons by attribution on {len(rows)} rows"
        data.record_fit(fitted, rows, note, neurons=fitted.chosen)
        return fitted

    def estimate_fit(self, estimator: FitEstimator) -> Self:
        def compute_cost() -> FitCost:
            rows = estimator.rows[: self.examples]
            # An interpolation point runs forward and backward through the blocks above its own, which
            # is one pass on average.
            gradient_passes = len(rows) * self.steps * estimator.checkpoint.depth
            return FitCost(eager_passes=estimator.count_prompt_passes(rows) + gradient_passes)

        estimator.add_cost(("attribution", self.steps), compute_cost)
        return replace(self, chosen=((0, 0),))

    def edit(self, model: Model) -> Edit:
        assert self.boost is not None
        hooks = {
            (Site.MLP_NEURONS, block): create_scaling_hook(neurons, self.boost)
            for block, neurons in group_by_block(self.chosen).items()
        }
        return Edit(hooks)
