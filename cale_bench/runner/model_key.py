"""The model's part of a cache key: its checkpoint, and any correction that its tokenizer applies to prompts.

A correction is hashed only for a model that needs it, so it does not invalidate other models' samples.
"""

import json

from cale_bench.engine.checkpoint import Checkpoint
from cale_bench.tasks.base import Task
from cale_bench.utils.files import get_cache_directory, read_json, write_atomically
from cale_bench.utils.hashing import compute_digest


def compute_model_key(checkpoint: Checkpoint, task: Task) -> str:
    key = checkpoint.compute_key(task.is_completion)
    uses_chat = checkpoint.uses_chat(task.is_completion)
    # `correction` is hashed, and is also the name of a property of `Tokenizer`.
    if uses_chat and checkpoint.template_has_reasoning_tag:
        correction = "reasoning_suffix"
    elif not uses_chat and task.has_space_before_answers:
        correction = "trims_turns"
    else:
        return key
    value = _read_tokenizer_property(checkpoint, uses_chat, correction)
    return compute_digest(key, correction, value) if value else key


def _read_tokenizer_property(checkpoint: Checkpoint, uses_chat: bool, name: str) -> object:
    """Return the tokenizer's property `name`. It is cached on disk, because a tokenizer imports torch."""
    path = get_cache_directory() / "tokenizers" / compute_digest(checkpoint.weights_key, uses_chat, name)
    if not path.exists():
        from cale_bench.engine.loading.loader import load_hf_tokenizer
        from cale_bench.engine.tokenization.tokenizer import Tokenizer

        tokenizer = Tokenizer(load_hf_tokenizer(checkpoint), uses_chat, model_eos_ids=None)
        write_atomically(path, json.dumps(getattr(tokenizer, name)))
    return read_json(path)
