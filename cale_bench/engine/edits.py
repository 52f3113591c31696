"""The types with which a method describes its changes to the forward pass.

This module does not import torch, so that commands on stored runs start quickly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING

from cale_bench.utils.errors import BenchError

if TYPE_CHECKING:
    from torch import Tensor


class Site(Enum):
    """An activation within a block that a hook can replace. The members are in execution order."""

    ATTENTION_INPUT = auto()  # [tokens, width], after the block's input norm, which OLMo 2 lacks
    QUERIES = auto()  # [tokens, heads, head_dim], after RoPE
    HEADS = auto()  # [tokens, heads, head_dim], each head's output before the output projection
    ATTENTION_OUTPUT = auto()  # [tokens, width], after the output projection
    ATTENTION_UPDATE = auto()  # [tokens, width], added to the residual stream, after any post-norm
    MLP_NEURONS = auto()  # [tokens, mlp_width], before the down-projection
    MLP_UPDATE = auto()  # [tokens, width], added to the residual stream
    BLOCK_OUTPUT = auto()  # [tokens, width]; block -1 is the embedding


# Tensors that a hook passes to later hooks of the same edit. Every tensor has one row per token.
State = dict[str, "Tensor"]
Hook = Callable[["Tensor", State], "Tensor"]

Unit = tuple[int, int]  # a block index, and the index of a head or neuron in that block
START_BY_POSITIONS = {"all": 0, "last": -1}  # `Edit.start` for each value of a method's `positions`


def group_by_block(units: Iterable[Unit]) -> dict[int, list[int]]:
    """Return the head or neuron indices of `units` for each block."""
    indices_by_block: dict[int, list[int]] = {}
    for block, index in units:
        indices_by_block.setdefault(block, []).append(index)
    return indices_by_block


def create_scaling_hook(indices: list[int], factor: float) -> Hook:
    """Return a hook that multiplies the heads or neurons at `indices` by `factor`."""

    def scale_units(activation: Tensor, state: State) -> Tensor:
        scaled = activation.clone()
        for index in indices:  # indexing with the list would copy it to the device on every call
            scaled[:, index] *= factor
        return scaled

    return scale_units


def get_level(site: Site, block: int) -> int:
    """Return the level of a hook point, which is its rank in the forward pass.

    The embedding is level 0, the inside of block b is level 2b+1, and its output is level 2b+2. The output
    has a separate level so that a method that edits it still shares the computation of the block.
    """
    return 2 * block + (2 if site is Site.BLOCK_OUTPUT else 1)


@dataclass(frozen=True, eq=False)
class Edit:
    """Hooks by site and block. Streams share edited activations only if they hold the same Edit object.

    A hook receives the packed tokens of many rows, so it must process each token independently.
    """

    hooks: Mapping[tuple[Site, int], Hook] = field(default_factory=dict)
    start: int = 0  # the first position edited; -1 is the last prompt token
    exit: int | None = None  # the block whose output goes to the LM head; later blocks are skipped

    def __post_init__(self) -> None:
        for point in self.hooks:
            if not isinstance(point, tuple) or not isinstance(point[0], Site):
                raise BenchError(f"Edit.hooks has the key {point!r}. Each key must be (Site.NAME, block).")

    @cached_property
    def levels(self) -> list[int]:
        """The distinct levels of the hooks, in ascending order."""
        return sorted({get_level(site, block) for site, block in self.hooks})
