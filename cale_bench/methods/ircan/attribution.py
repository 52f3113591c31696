"""IRCAN's attribution by integrated gradients (Shi et al. 2024). Imports torch.

Let u and w be one block's neuron activations at the last prompt token, without and with the context. Let
P(x) be the probability of the answer's first token when x replaces w. With m steps:

    attribution = (w - u) / m * sum_k grad P(u + (k / m)(w - u)),  k = 1..m

This is the paper's form. The authors' code differentiates with respect to w, which weights step k by k / m.
"""

from functools import partial

import torch
from torch import Tensor

from cale_bench.engine.eager_forward import ForwardTrace
from cale_bench.engine.edits import Site, Unit
from cale_bench.engine.jobs import Tokens
from cale_bench.engine.model import Model
from cale_bench.utils.errors import BenchError

# Both values are those of the authors' code.
RELATIVE_ATTRIBUTION_THRESHOLD = 0.1  # as a fraction of the example's largest attribution
MAX_NEURONS_PER_EXAMPLE = 20


def compute_attribution(
    model: Model, prompt: Tokens, no_context: Tokens, answer_token: int, steps: int, max_batch_size: int
) -> Tensor:
    """Return the attribution of every neuron, [blocks, mlp_width]. The layers must be differentiable.

    A batch holds at most `max_batch_size` interpolation points, but always all `steps` points of a block.
    """
    u = torch.stack(ForwardTrace(model, no_context).neuron_activations).float()
    trace = ForwardTrace(model, prompt)
    difference = torch.stack(trace.neuron_activations).float() - u  # w - u
    fractions = torch.arange(1, steps + 1, device=model.device)[:, None] / steps  # k / m, [steps, 1]
    blocks_per_batch = max(1, max_batch_size // steps)
    mean_gradients = []
    for first_block in range(0, model.depth, blocks_per_batch):
        blocks = slice(first_block, first_block + blocks_per_batch)
        points = (u[blocks, None] + fractions * difference[blocks, None]).requires_grad_()
        (gradient,) = torch.autograd.grad(
            _compute_answer_probabilities(trace, first_block, points, answer_token).sum(), points
        )
        mean_gradients.append(gradient.mean(1))
    return difference * torch.cat(mean_gradients)


def _compute_answer_probabilities(
    trace: ForwardTrace, first_block: int, points: Tensor, answer_token: int
) -> Tensor:
    """Return P(x) for each x in `points`, which is [blocks, steps, mlp_width] and starts at `first_block`.

    A block's points enter the batch at that block, because they do not affect the blocks below it.
    """
    hidden = trace.block_inputs[first_block].expand(0, -1)
    for block in range(first_block, trace.model.depth):
        hidden = hidden.to(trace.model.device_of(block))
        replacements = {}
        if block - first_block < len(points):
            block_points = points[block - first_block].to(hidden.device, hidden.dtype)
            hidden = torch.cat([hidden, trace.block_inputs[block].expand(len(block_points), -1)])
            replacements = {Site.MLP_NEURONS: partial(_replace_last_rows, block_points)}
        hidden = trace.run_alternatives(block, hidden, replacements)
    return trace.model.compute_log_probabilities(hidden)[:, answer_token].exp()


def _replace_last_rows(new_rows: Tensor, neurons: Tensor) -> Tensor:
    return torch.cat([neurons[: -len(new_rows)], new_rows])


def select_top_neurons(attribution: Tensor) -> list[Unit]:
    """Return the neurons that one example votes for, best first. `attribution` is [blocks, mlp_width]."""
    if not attribution.isfinite().all():
        raise BenchError("IRCAN's attribution is NaN or infinite. Try model.dtype=float32.")
    values, indices = attribution.flatten().topk(min(MAX_NEURONS_PER_EXAMPLE, attribution.numel()))
    selected_indices = indices[(values >= RELATIVE_ATTRIBUTION_THRESHOLD * values[0]) & (values > 0)]
    return [divmod(index, attribution.shape[1]) for index in selected_indices.tolist()]
