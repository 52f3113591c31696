"""The LM head. Its logits are float32, since GPT-2's are near -100, where bfloat16's resolution is 0.5."""

import torch
from torch import Tensor


class LMHead:
    """Maps [rows, width] to [rows, vocabulary]. This base class is differentiable and runs on any device."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return the logits in the model's dtype."""
        return hidden @ self.weight.T

    def compute_float32_logits(self, hidden: Tensor) -> Tensor:
        """Return the logits with float32 precision, without making a float32 copy of the weight."""
        logits = self.compute_logits(hidden)
        if logits.dtype == torch.float32:
            return logits
        return logits.float().add_(self.compute_rounding_error(hidden.detach(), logits.detach()))

    def compute_rounding_error(self, hidden: Tensor, logits: Tensor) -> Tensor:
        """Return the exact product minus the rounded `logits`. addmm subtracts in its float32 accumulator."""
        return logits.addmm(hidden, self.weight.T, beta=-1)
