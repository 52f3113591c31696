"""Application of each edit's hooks to its rows of the packed tensor, with state carried between stages."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cale_bench.engine.batch_planner import Stage
from cale_bench.engine.devices.transfer import copy_to_device
from cale_bench.engine.edits import Edit, Hook, Site, State
from cale_bench.engine.model import ActivationTransform, Shard
from cale_bench.utils.errors import BenchError
from cale_bench.versioning.sources import is_built_in


@dataclass(frozen=True)
class HookContext:
    """The rows and the state of one edit's hooks in one chunk."""

    rows: Tensor | None  # indices within the chunk, or None for all rows
    state: State
    fallback_device: torch.device | None  # `model.device` if the model is on several devices


class StageHooks:
    """The hooks of one stage. Each edit inherits its state from the hooks of the previous stage."""

    def __init__(self, stage: Stage, previous: "StageHooks | None", shard: Shard) -> None:
        self.stage = stage
        self.device = shard.device
        self.fallback_device = shard.model.hook_fallback_device
        self.inherited_states: dict[Edit, State] = {}
        self.chunk_states: dict[Edit, list[State]] = {edit: [] for edit in stage.edited_rows}  # one per chunk
        self.hook_contexts: dict[Edit, HookContext] = {}  # for the current chunk
        if previous is not None:
            self._inherit_states(previous)

    def _inherit_states(self, previous: "StageHooks") -> None:
        """Gather each edit's state from the rows of the previous stage into the rows of this stage."""
        for edit, rows in self.stage.edited_rows.items():
            states = previous.chunk_states.get(edit)
            if states and states[0]:
                previous_rows = previous.stage.edited_rows[edit]
                source_rows = self.stage.source_rows[rows]
                indices = copy_to_device(np.searchsorted(previous_rows, source_rows), self.device)
                self.inherited_states[edit] = {
                    name: torch.cat([state[name].to(self.device) for state in states])[indices]
                    for name in states[0]
                }

    def enter_chunk(self, chunk: range) -> None:
        """Create the hook contexts for the packed rows in `chunk`."""
        self.hook_contexts = {}
        for edit, rows in self.stage.edited_rows.items():
            if edit.levels[-1] < self.stage.levels.start:
                continue
            start, stop = np.searchsorted(rows, (chunk.start, chunk.stop))
            if start == stop:
                continue
            state = {name: tensor[start:stop] for name, tensor in self.inherited_states.get(edit, {}).items()}
            self.chunk_states[edit].append(state)
            if stop - start == len(chunk):
                chunk_rows = None
            else:
                chunk_rows = copy_to_device(rows[start:stop] - chunk.start, self.device)
            self.hook_contexts[edit] = HookContext(chunk_rows, state, self.fallback_device)

    def get_transforms(self, block: int) -> dict[Site, ActivationTransform]:
        """Return, for each hooked site of `block`, the function that applies the current chunk's hooks."""
        transforms: dict[Site, ActivationTransform] = {}
        for site in Site:
            hooks = []
            for edit, context in self.hook_contexts.items():
                hook = edit.hooks.get((site, block))
                if hook:
                    hooks.append((hook, context))
            if hooks:
                transforms[site] = partial(apply_hooks, hooks)
        return transforms


def apply_hooks(hooks: list[tuple[Hook, HookContext]], activation: Tensor) -> Tensor:
    """Apply each hook, in order, to its rows of `activation`, which is [tokens, ...]."""
    is_copy = False  # a hook may have stored `activation` in its state, so copy it before the first write
    for hook, context in hooks:
        if context.rows is not None:
            rows = context.rows.to(activation.device)
            hook_input = activation.index_select(0, rows)
            if not is_copy:
                activation = activation.clone()
            activation.index_copy_(0, rows, _call_hook(hook, hook_input, context))
            is_copy = True
        elif is_builtin_function(hook):
            activation = _call_hook(hook, activation, context)
            is_copy = False
        else:
            # A user's hook may write in place to its input, or to a tensor in its state. Copying the input
            # and the output gives that the same effect as when the hook gets only some of the rows.
            activation = _call_hook(hook, activation.clone(), context).clone()
            is_copy = True
    return activation


def is_builtin_function(function: Callable[..., Tensor]) -> bool:
    """Return whether `function` is defined in this package."""
    if isinstance(function, partial):
        function = function.func
    return is_built_in(str(getattr(function, "__module__", "")))


def _call_hook(hook: Hook, activation: Tensor, context: HookContext) -> Tensor:
    """Call `hook`, validate its output's shape, and cast it to the device and dtype of `activation`."""
    if context.fallback_device is None:
        output = hook(activation, context.state)
    else:
        output = _call_hook_with_device_fallback(hook, activation, context.state, context.fallback_device)
    if getattr(output, "shape", None) != activation.shape:
        name = getattr(hook, "__qualname__", "a hook")
        raise BenchError(f"{name} must return a tensor of its input's shape, {tuple(activation.shape)}.")
    return output.to(activation.device, activation.dtype)


def _call_hook_with_device_fallback(
    hook: Hook, activation: Tensor, state: State, fallback_device: torch.device
) -> Tensor:
    """Call `hook` on the device of `activation`. After a device mismatch, retry on `fallback_device`.

    The retry supports hooks that create their constant tensors on `model.device`.
    """
    initial_state = dict(state)

    def call_on_device(device: torch.device) -> Tensor:
        state.clear()
        state.update({name: tensor.to(device) for name, tensor in initial_state.items()})
        return hook(activation.to(device), state)

    try:
        return call_on_device(activation.device)
    except RuntimeError as error:
        if "same device" not in str(error):
            raise
    return call_on_device(fallback_device)
