"""Application of an edit to the transformers forward pass, through PyTorch module hooks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from cale_bench.engine.edits import Edit, Site
from cale_bench.engine.hooks import HookContext, apply_hooks
from cale_bench.engine.model import Model
from cale_bench.engine.sequence import validate_edit_blocks
from cale_bench.utils.errors import BenchError

# Options of `generate` under which the input of the first forward pass is not exactly the prompt.
UNSUPPORTED_GENERATE_OPTIONS = (
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "assistant_model",
    "assistant_early_exit",
)


class ForwardPassState:
    """Tracks the current forward pass, to determine which of its tokens the edit applies to."""

    def __init__(self, edit: Edit, model: Model) -> None:
        self.edit = edit
        self.is_generating = False
        self.fallback_device = model.hook_fallback_device
        self.prompt_lengths: Tensor | None = None  # [batch, 1]
        self.hook_context = HookContext(rows=None, state={}, fallback_device=self.fallback_device)

    def begin_forward_pass(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        rows = self._get_edited_rows(kwargs.get("position_ids")) if self.edit.start else None
        self.hook_context = HookContext(rows=rows, state={}, fallback_device=self.fallback_device)

    def _get_edited_rows(self, positions: Tensor | None) -> Tensor:
        """Return the flat indices of the [batch, tokens] `positions` at or after the edit's start."""
        if not self.is_generating or positions is None:
            raise BenchError(
                "this method does not start at the first token, so it needs the prompt length, which is "
                "known only within `generate`. To score text or call the model directly, apply it with "
                "positions='all'."
            )
        if self.prompt_lengths is None:
            self.prompt_lengths = positions[:, -1:] + 1
        start = self.prompt_lengths + self.edit.start if self.edit.start < 0 else self.edit.start
        return (positions >= start).flatten().nonzero()[:, 0]

    def save_exit_hidden_states(self, hidden: Tensor) -> Tensor:
        self.exit_hidden_states = hidden
        return hidden

    def get_exit_hidden_states(self, last_hidden: Tensor) -> Tensor:
        return self.exit_hidden_states

    def run_generate(
        self, hf_generate: Callable[..., Any], default_config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Call `hf_generate`, taking the input of its first forward pass as the prompt."""
        config = kwargs.get("generation_config") or default_config
        for name in UNSUPPORTED_GENERATE_OPTIONS:
            if kwargs.get(name, getattr(config, name, None)):
                raise BenchError(
                    f"the prompt length cannot be determined when {name} is set. "
                    "Remove that option, or use positions='all'."
                )
        self.is_generating = True
        self.prompt_lengths = None
        try:
            return hf_generate(*args, **kwargs)
        finally:
            self.is_generating = False

    def apply_hook(self, site: Site, block: int, activation: Tensor) -> Tensor:
        if self.hook_context.rows is not None and not len(self.hook_context.rows):
            return activation
        return apply_hooks([(self.edit.hooks[site, block], self.hook_context)], activation)


@contextmanager
def apply_edit(model: Model, edit: Edit) -> Iterator[None]:
    """Apply `edit` to `model.hf_model` for the duration of the context."""
    validate_edit_blocks((edit,), model.depth)
    if any(site is Site.QUERIES for site, _ in edit.hooks):
        raise BenchError(
            "the queries (Site.QUERIES) of a transformers model cannot be hooked. "
            "Use evaluate or answer for this method."
        )
    state = ForwardPassState(edit, model)
    hf_model = model.hf_model
    with ExitStack() as stack:
        stack.enter_context(
            hf_model.base_model.register_forward_pre_hook(state.begin_forward_pass, with_kwargs=True)
        )
        for site, block in sorted(edit.hooks, key=lambda point: (point[1], point[0].value)):
            stack.enter_context(model.register_hook(block, site, partial(state.apply_hook, site, block)))
        if edit.exit is not None:
            # The later blocks still run, so that the KV cache has every layer that transformers expects.
            last_block = model.depth - 1
            stack.enter_context(
                model.register_hook(edit.exit, Site.BLOCK_OUTPUT, state.save_exit_hidden_states)
            )
            stack.enter_context(
                model.register_hook(last_block, Site.BLOCK_OUTPUT, state.get_exit_hidden_states)
            )
        if edit.start:
            generate = partial(state.run_generate, hf_model.generate, hf_model.generation_config)
            stack.enter_context(patch.object(hf_model, "generate", generate))
        yield
