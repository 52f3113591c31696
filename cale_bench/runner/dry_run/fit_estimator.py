"""The runner's implementation of `FitEstimator`."""

from collections.abc import Callable, Hashable, Sequence

from cale_bench.core.fit import FitCost
from cale_bench.runner.dry_run.cost_model import CostEstimator
from cale_bench.runner.logit_lens import measure_context_divergences
from cale_bench.tasks.base import Row, Task


class DryRunFitEstimator:
    """Collects the costs that a component reports. See `FitEstimator` for the methods."""

    def __init__(
        self,
        cost_estimator: CostEstimator,
        task: Task,
        rows: Sequence[Row],
        mark_counted: Callable[[Hashable], bool],
    ) -> None:
        """`mark_counted` records a key, and returns whether it is new."""
        self._cost_estimator = cost_estimator
        self._task = task
        self._mark_counted = mark_counted
        self.rows = rows
        self.checkpoint = cost_estimator.checkpoint
        self.costs: list[FitCost] = []

    def count_tokens(self, text: str) -> int:
        return len(self._cost_estimator.base_tokenizer.encode_plain(text))

    def count_prompt_passes(self, rows: Sequence[Row]) -> float:
        initial_passes = self._cost_estimator.token_passes
        last_block = self.checkpoint.depth - 1
        list(
            measure_context_divergences(self._cost_estimator, self._task, {row: [last_block] for row in rows})
        )
        prompt_passes = self._cost_estimator.token_passes - initial_passes
        self._cost_estimator.token_passes = initial_passes  # they count only if the component reports them
        return prompt_passes

    def add_cost(self, key: Hashable, compute_cost: Callable[[], FitCost]) -> None:
        if self._mark_counted(key):
            self.costs.append(compute_cost())
