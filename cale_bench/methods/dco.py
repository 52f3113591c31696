"""DCO (arXiv 2606.03022): damp the component of each head's output that is orthogonal to the block's input.

The anchor c is the block's normalised input, scaled to unit length. Head i has the attention result a_i and
the slice W_i of the output projection, so its output is o_i = W_i a_i:

    t_i      = o_i . c
    rho_i    = |o_i - t_i c| / |o_i|
    z_i      = rho_i, standardised over the block's heads
    lambda_i = sigmoid(-beta (z_i - tau))
    output   = sum_i [t_i c + lambda_i (o_i - t_i c)]

It acts at every position, in blocks `start` to `end` - 1.

Where the paper and the authors' code differ, the defaults follow the code: z uses the sample standard
deviation, c includes the input norm's gain, `end` is exclusive, and prompt positions are edited too. There
are two differences from that code. The gate is computed in float32, because rho is just below 1, where
bfloat16 is too coarse to rank the heads. A bias of the output projection is added once, and not dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal, Self

from cale_bench.engine.architectures import Shape
from cale_bench.engine.edits import Edit, Hook, Site, State
from cale_bench.methods.base import Method
from cale_bench.utils.errors import BenchError

if TYPE_CHECKING:
    from torch import Tensor

    from cale_bench.engine.model import Model

EPSILON = 1e-6
# Receives a block's index, and its rho and lambda, both [tokens, heads].
GateCallback = Callable[[int, "Tensor", "Tensor"], None]

# The authors' (beta, tau, start, end), by benchmark and by model depth: 32 for 8B, and 80 for 70B.
TASK_SETTINGS = {
    "xsum": {32: (0.5, 1.0, 15, 25), 80: (3.5, 1.0, 38, 62)},
    "nq_swap": {32: (3.5, 1.0, 10, 30), 80: (3.5, 1.0, 25, 75)},
    "memotrap": {32: (2.0, 1.0, 15, 25), 80: (2.0, 1.0, 38, 62)},
    "ifeval": {32: (1.5, 0.75, 15, 25), 80: (3.5, 0.75, 38, 62)},
    "nq_open_oracle": {32: (3.0, 0.75, 10, 25), 80: (2.0, 1.0, 25, 75)},
    "nq_open": {32: (5.0, 1.1, 15, 30), 80: (2.0, 1.0, 30, 70)},
    "truthfulqa": {32: (2.0, 0.8, 10, 28), 80: (2.0, 0.8, 25, 70)},
    "triviaqa": {32: (5.0, 1.2, 15, 30), 80: (2.0, 1.0, 30, 70)},
    "musique_cot_open_book": {32: (2.0, 2.0, 15, 30), 80: (2.0, 2.0, 38, 75)},
    "musique_direct_open_book": {32: (2.0, 0.75, 15, 25), 80: (2.0, 1.0, 38, 75)},
    "musique_cot_closed_book": {32: (2.0, 1.0, 15, 30), 80: (2.0, 1.0, 33, 70)},
    "musique_direct_closed_book": {32: (2.0, 1.75, 15, 25), 80: (2.0, 1.0, 33, 70)},
}
DEFAULT_TASK_SETTINGS = {32: (2.0, 1.0, 15, 25)}


@dataclass(frozen=True, kw_only=True)
class DCO(Method):
    """See the module docstring for the equations, and docs/methods.md for the settings."""

    cache_id = "DCO"

    beta: float | None
    tau: float | None
    start: int | None
    end: int | None
    constant: float | None  # replaces every lambda_i, as a control experiment
    form: Literal["gram", "literal"]
    std: Literal["sample", "population"]
    anchor: Literal["gain", "plain"]
    precision: Literal["float32", "native"]

    def get_unsupported_reason(self, shape: Shape) -> str | None:
        if shape.has_input_norm:
            return None
        return "DCO takes its anchor from a block's input norm, and this model has none."

    def resolve_defaults(self, shape: Shape, benchmark: str) -> Self:
        default_beta, default_tau, default_start, default_end = _get_default_settings(benchmark, shape.depth)
        start = default_start if self.start is None else self.start
        end = default_end if self.end is None else self.end
        if not 0 <= start < end <= shape.depth:
            raise BenchError(
                f"method.start={start}, method.end={end}, "
                f"but this model needs 0 <= start < end <= {shape.depth}."
            )
        beta = default_beta if self.beta is None else self.beta
        tau = default_tau if self.tau is None else self.tau
        return replace(self, beta=beta, tau=tau, start=start, end=end)

    def compute_gate(self, rho: Tensor) -> Tensor:
        """Return lambda from `rho`. Both are [tokens, heads]."""
        assert self.beta is not None and self.tau is not None
        if self.constant is not None:
            return rho.new_full(rho.shape, self.constant)
        deviation = rho.std(-1, correction=1 if self.std == "sample" else 0, keepdim=True)
        z = (rho - rho.mean(-1, keepdim=True)) / (deviation + EPSILON)
        return (-self.beta * (z - self.tau)).sigmoid()

    def decompose_literal(self, heads: Tensor, anchor: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return rho and t, both [tokens, heads], by materialising every o_i.

        `heads` has every a_i, [tokens, heads, head_dim]. `anchor` is c before it is scaled to unit length,
        [tokens, width]. `weight` is the output projection, [width, heads * head_dim].
        """
        heads = self._cast_to_precision(heads)
        c = (anchor / self._compute_norm(anchor))[:, None]
        head_weights = _split_weight_by_head(self._cast_to_precision(weight), heads.shape[1])
        outputs = (heads.transpose(0, 1) @ head_weights).transpose(0, 1)  # [tokens, heads, width]
        del head_weights  # it may be a float32 copy of the projection
        t = (outputs * c).sum(-1)
        rho = _compute_orthogonality((outputs - t[..., None] * c).norm(dim=-1), outputs.norm(dim=-1))
        return rho, t

    def decompose_gram(
        self, heads: Tensor, anchor: Tensor, weight: Tensor, gram: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the result of `decompose_literal` without a [tokens, heads, width] tensor.

        It uses t_i = a_i . (W_i^T c) and |o_i|^2 = a_i^T (W_i^T W_i) a_i. `gram` has every W_i^T W_i,
        [heads, head_dim, head_dim].
        """
        heads = self._cast_to_precision(heads)
        # This product costs as much as the output projection itself, so it stays in the model's dtype.
        projected_anchor = (anchor @ weight).view(heads.shape)
        t = (heads * projected_anchor).sum(-1) / self._compute_norm(anchor)
        by_head = heads.transpose(0, 1)  # [heads, tokens, head_dim]
        squared_norm = (by_head @ gram).mul_(by_head).sum(-1).T.clamp(min=0)
        rho = _compute_orthogonality((squared_norm - t.square()).clamp(min=0).sqrt(), squared_norm.sqrt())
        return rho, t

    def edit(self, model: Model, gate_callback: GateCallback | None = None) -> Edit:
        """Return three hooks for each block: to store the anchor, damp the heads and restore t_i c.

        They compute output = W concat(lambda_i a_i) + (sum_i (1 - lambda_i) t_i) c, in which the model's own
        output projection applies W.
        """
        if reason := self.get_unsupported_reason(model.shape):
            raise BenchError(reason)
        assert self.start is not None and self.end is not None
        hooks: dict[tuple[Site, int], Hook] = {}
        for block in range(self.start, self.end):
            if self.anchor == "gain":
                hooks[Site.ATTENTION_INPUT, block] = partial(_store_anchor, subtract_mean=False)
            else:
                hooks[Site.BLOCK_OUTPUT, block - 1] = partial(
                    _store_anchor, subtract_mean=model.uses_layer_norm
                )
            hooks[Site.HEADS, block] = self._create_damping_hook(model, block, gate_callback)
            hooks[Site.ATTENTION_OUTPUT, block] = _add_aligned_component
        return Edit(hooks)

    def _create_damping_hook(self, model: Model, block: int, gate_callback: GateCallback | None) -> Hook:
        weight = model.get_projection_weight(block)
        if self.form == "gram":
            head_weights = _split_weight_by_head(self._cast_to_precision(weight), model.heads)
            decompose = partial(self.decompose_gram, weight=weight, gram=head_weights @ head_weights.mT)
        else:
            decompose = partial(self.decompose_literal, weight=weight)

        def damp_heads(heads: Tensor, state: State) -> Tensor:  # [tokens, heads, head_dim]
            anchor = state["anchor"]
            rho, t = decompose(heads, anchor)
            gate = self.compute_gate(rho)
            if gate_callback:
                gate_callback(block, rho, gate)
            state["anchor_scale"] = ((1 - gate) * t).sum(-1, keepdim=True) / self._compute_norm(anchor)
            return heads.clone().mul_(gate[..., None])  # in place, to avoid a float32 copy of `heads`

        return damp_heads

    def _cast_to_precision(self, tensor: Tensor) -> Tensor:
        return tensor.float() if self.precision == "float32" else tensor

    def _compute_norm(self, vectors: Tensor) -> Tensor:
        """Return the [tokens, 1] norms of `vectors` in the gate's dtype, without a copy in that dtype."""
        gate_dtype = self._cast_to_precision(vectors[:0]).dtype
        norm: Tensor = vectors.norm(dim=-1, keepdim=True, dtype=gate_dtype)
        return norm.clamp(min=1e-12)


def _get_default_settings(benchmark: str, depth: int) -> tuple[float, float, int, int]:
    """Return (beta, tau, start, end). A depth that the authors did not use scales their 32-block range."""
    settings_by_depth = TASK_SETTINGS.get(benchmark, DEFAULT_TASK_SETTINGS)
    if depth in settings_by_depth:
        return settings_by_depth[depth]
    beta, tau, start, end = settings_by_depth[32]
    return beta, tau, round(start * depth / 32), round(end * depth / 32)


def _compute_orthogonality(orthogonal_norm: Tensor, norm: Tensor) -> Tensor:
    return orthogonal_norm / (norm + EPSILON)


def _store_anchor(hidden: Tensor, state: State, subtract_mean: bool) -> Tensor:
    state["anchor"] = hidden - hidden.mean(-1, keepdim=True) if subtract_mean else hidden
    return hidden


def _add_aligned_component(output: Tensor, state: State) -> Tensor:
    """Add (sum_i (1 - lambda_i) t_i) c, which the damping removed along the anchor."""
    return output.clone().addcmul_(state.pop("anchor_scale"), state.pop("anchor"))


def _split_weight_by_head(weight: Tensor, head_count: int) -> Tensor:
    """Return every W_i^T, [heads, head_dim, width]."""
    return weight.T.reshape(head_count, -1, len(weight))
