"""Inference-Time Intervention, or ITI (Li et al. 2023): shift heads along a direction of true answers.

    a_i <- a_i + strength * sigma_i * theta_i

a_i is the result of head i before the output projection. The shifted heads are those whose linear probes
best separate true from false TruthfulQA answers. theta_i is a unit vector, and sigma_i is the standard
deviation of a_i along it: see `probes`.

By default it acts on the last prompt token and the tokens after it, as the authors' code does in generation.
The checkpoints behind the published scores store the shift as a bias instead, which acts at every position.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal, Self

from cale_bench.core.fit import ExternalDataset, FitCost, FitData, FitEstimator, FitInputs
from cale_bench.core.fitted_fields import fitted_field
from cale_bench.engine.architectures import Shape
from cale_bench.engine.edits import START_BY_POSITIONS, Edit, Site, State, Unit
from cale_bench.methods.base import Method
from cale_bench.methods.iti.questions import create_task, format_prompts, load_questions
from cale_bench.utils.errors import require_positive

if TYPE_CHECKING:
    from torch import Tensor

    from cale_bench.engine.model import Model

PAPER_HEAD_COUNT = 48


@dataclass(frozen=True, kw_only=True)
class ITI(Method):
    """`direction` selects theta: the difference of the class means, or the probe's weights."""

    cache_id = "ITI"

    heads: int | None
    strength: float
    direction: Literal["means", "probe"]
    positions: Literal["all", "last"]
    shifts: tuple[tuple[Unit, tuple[float, ...]], ...] = fitted_field(())  # sigma * theta for each head

    def __post_init__(self) -> None:
        require_positive("method", self, "heads")

    def resolve_defaults(self, shape: Shape, benchmark: str) -> Self:
        return replace(self, heads=shape.resolve_head_count("method.heads", self.heads, PAPER_HEAD_COUNT))

    def get_fit_inputs(self) -> FitInputs:
        return FitInputs(
            external_dataset=ExternalDataset(
                name="truthfulqa", create_task=create_task, load_rows=load_questions, min_row_count=5
            )
        )

    def fit(self, data: FitData) -> Self:
        from cale_bench.methods.iti.probes import load_or_fit_probes  # imports NumPy

        probes = load_or_fit_probes(data)
        heads = probes.select_heads(self.heads)
        vectors = probes.means if self.direction == "means" else probes.probe
        fitted = replace(self, shifts=tuple((head, tuple(vectors[head].tolist())) for head in heads))
        accuracy = probes.accuracy[*zip(*heads, strict=True)].mean()
        note = (
            f"{len(heads)} heads by probes on {len(data.rows)} TruthfulQA questions, "
            f"with a mean held-out accuracy of {accuracy:.1%}"
        )
        data.record_fit(fitted, data.rows, note, heads=heads)
        return fitted

    def estimate_fit(self, estimator: FitEstimator) -> Self:
        def compute_cost() -> FitCost:
            """Count a row's question once, and only its long prompts, of which the others are prefixes."""
            token_count = 0
            for row in estimator.rows:
                long_prompts = format_prompts(row)[len(row.choices) :]
                shared_token_count = (len(long_prompts) - 1) * estimator.count_tokens(row.question)
                token_count += sum(map(estimator.count_tokens, long_prompts)) - shared_token_count
            return FitCost(batched_passes=token_count)

        estimator.add_cost("probes", compute_cost)
        return replace(self, shifts=(((0, 0), (0.0,)),))

    def edit(self, model: Model) -> Edit:
        import torch

        shift_by_block: dict[int, Tensor] = {}  # each [heads, head_dim]
        for (block, head), vector in self.shifts:
            block_shift = shift_by_block.setdefault(block, torch.zeros(model.heads, model.head_dim))
            block_shift[head] = torch.tensor(vector)
        hooks = {
            (Site.HEADS, block): partial(_add_shift, self.strength * shift.to(model.device_of(block)))
            for block, shift in shift_by_block.items()
        }
        return Edit(hooks, start=START_BY_POSITIONS[self.positions])


def _add_shift(shift: Tensor, heads: Tensor, state: State) -> Tensor:
    return heads + shift
