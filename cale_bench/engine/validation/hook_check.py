"""Runs the hooks of edits on synthetic and real activations, for the tests in `invariance`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from cale_bench.engine.devices.transfer import use_device
from cale_bench.engine.edits import Edit, Site
from cale_bench.engine.hooks import HookContext, apply_hooks
from cale_bench.engine.model import Model
from cale_bench.engine.sequence import validate_edit_blocks
from cale_bench.engine.validation.invariance import (
    ROW_COUNT,
    TOLERANCES,
    CheckBatch,
    InvarianceCheck,
    get_tolerance,
    normalize_output,
)
from cale_bench.engine.validation.real_inputs import RealInputs

# Powers of 10. The range is wide, so that tokens lie on both sides of a hook's threshold, and so that a
# weak contribution from a large token is visible in a small one.
HOOK_SCALE_EXPONENTS = -2.0, 3.0


def get_activation_shape(model: Model, site: Site, block: int) -> tuple[int, ...]:
    """Return the shape of one token's activation at `site`."""
    if site in (Site.QUERIES, Site.HEADS):
        return model.heads, model.head_dim
    if site is Site.MLP_NEURONS:
        layer: Any = model.blocks[block].get_submodule(model.architecture.down_projection)
        return (layer.weight.shape[0 if isinstance(layer, Conv1D) else 1],)
    return (model.config.hidden_size,)


def sample_activations(
    model: Model, site: Site, block: int, scale_exponents: tuple[float, float], generator: torch.Generator
) -> Tensor:
    """Return synthetic activations at `site`, as [3 * ROW_COUNT, *activation shape].

    The scales of the reference rows span `scale_exponents`, and the low and high rows follow. All rows have
    a common component, as real activations do.
    """
    low, high = scale_exponents
    extreme_exponents = torch.tensor([low - 1, high]).repeat_interleave(ROW_COUNT)
    scales = 10 ** torch.cat([torch.linspace(low, high, ROW_COUNT), extreme_exponents])
    shape = get_activation_shape(model, site, block)
    values = torch.randn(len(scales), *shape, generator=generator) + torch.randn(shape, generator=generator)
    return (values * scales.view(-1, *[1] * len(shape))).to(model.dtype)


def list_hook_points(edit: Edit) -> list[tuple[Site, int]]:
    """Return the (site, block) of each hook that runs, in the order of the forward pass."""
    points = [(site, block) for site, block in edit.hooks if edit.exit is None or block <= edit.exit]
    return sorted(points, key=lambda point: (point[1], point[0].value))


class HookCheck(InvarianceCheck):
    """Checks each hook as one function. The hooks of an edit share a `state`, as they do in the engine."""

    max_row_count = 513

    def __init__(self, edits: Sequence[tuple[Edit, Model]], real_inputs: RealInputs) -> None:
        for edit, model in edits:
            validate_edit_blocks((edit,), model.depth)
        self.edits = edits
        self.real_inputs = real_inputs
        self.hook_points = [(model, *point) for edit, model in edits for point in list_hook_points(edit)]
        self.signature = tuple((edit.start, edit.exit, *list_hook_points(edit)) for edit, _ in edits)
        self.tolerance = max(
            (get_tolerance(model.dtype, model.device) for _, model in edits),
            default=TOLERANCES[torch.float32],
        )

    def sample_inputs(self, generator: torch.Generator) -> list[Tensor]:
        return [sample_activations(*point, HOOK_SCALE_EXPONENTS, generator) for point in self.hook_points]

    def get_real_inputs(self) -> list[Tensor]:
        return [self.real_inputs.get_activations(*point) for point in self.hook_points]

    @torch.inference_mode()
    def compute_outputs(self, inputs: list[Tensor], batch: CheckBatch) -> list[Tensor]:
        outputs: list[Tensor] = []
        for edit, model in self.edits:
            hook_context = HookContext(None, {}, model.hook_fallback_device)
            for site, block in list_hook_points(edit):
                self.function_index = len(outputs)
                device = model.device_of(block)
                activations = inputs[self.function_index][batch.rows].to(device)
                with use_device(device):
                    output = apply_hooks([(edit.hooks[site, block], hook_context)], activations)
                outputs.append(normalize_output(output[batch.compared_indices]))
        return outputs

    def measure_error(self, actual: Tensor, expected: Tensor) -> Tensor:
        magnitude = actual.abs().maximum(expected.abs()).amax(-1)
        return (actual - expected).abs().amax(-1) / magnitude.clamp(min=1e-6)
