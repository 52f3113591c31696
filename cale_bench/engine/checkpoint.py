"""Reads a model's dimensions, dtype, prompt format and cache key without loading weights or torch."""

import re
from dataclasses import dataclass
from typing import Any

from cale_bench.core.reasoning import has_reasoning_tag
from cale_bench.engine.architectures import ARCHITECTURES, Architecture, Shape, get_architecture
from cale_bench.engine.devices.selection import select_default_dtype
from cale_bench.models.files import ModelFiles
from cale_bench.models.settings import ModelSettings
from cale_bench.models.tokenizer_class import has_mislabelled_tokenizer
from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import read_optional_json
from cale_bench.utils.hashing import compute_digest

# Increment this when a fix in the engine or in tokenisation changes outputs. It invalidates the stored rows.
ENGINE_VERSION = 2
# The default system message of Qwen2 and Qwen2.5, and the tool syntax of Qwen2.5 and Qwen3.
QWEN_DEFAULT_TEMPLATE_PATTERN = re.compile(r"You are a helpful assistant|<tool_call>")


@dataclass(frozen=True)
class Checkpoint:
    """A model's files and metadata, with the `auto` values of its settings resolved."""

    name: str
    files: ModelFiles
    shape: Shape
    vocabulary_size: int
    max_sequence_length: int
    dtype: str
    chat: bool  # whether question and instruction prompts use the chat template
    # Whether text completion prompts use it too. This requires `model.chat=true`, because a chat model
    # restarts an unfinished sentence instead of continuing it.
    chat_for_completions: bool
    max_gpu_count: int = 1  # the maximum number of GPUs for one copy of the model
    template_has_reasoning_tag: bool = False
    has_mislabelled_tokenizer: bool = False
    may_be_chat_model: bool = False  # `model.chat=auto` selected plain prompts, but the files are ambiguous

    @property
    def depth(self) -> int:
        return self.shape.depth

    @property
    def _key_parts(self) -> list[object]:
        parts: list[object] = [ENGINE_VERSION, self.files.version, self.dtype]
        if self.has_mislabelled_tokenizer:  # release 0.1.0 may have stored incorrectly tokenized rows for it
            parts.append("mislabelled_tokenizer")
        return parts

    @property
    def weights_key(self) -> str:
        """The cache key for results that do not depend on the prompt format."""
        return compute_digest(*self._key_parts)

    def uses_chat(self, is_completion: bool) -> bool:
        """Return whether a task's prompts use the chat template, given the task's `is_completion`."""
        return self.chat_for_completions if is_completion else self.chat

    def compute_key(self, is_completion: bool) -> str:
        """Return the cache key for the weights and the prompt format of a task with `is_completion`."""
        return compute_digest(*self._key_parts, self.uses_chat(is_completion))


def inspect_checkpoint(
    name: str, settings: ModelSettings, device: str, files: ModelFiles | None = None
) -> Checkpoint:
    """Read the model's config and chat template. Raise BenchError if the model is unsupported.

    `device` resolves `dtype=auto`. Pass `files` if the files at `settings.path` are already located.
    """
    files = files or ModelFiles.from_path(settings.path, settings.revision)
    config = read_optional_json(files.find_file("config.json"))
    architecture = _get_supported_architecture(name, config)
    text_config = _get_text_config(name, config, architecture)
    shape = Shape(
        depth=text_config[architecture.depth_key],
        heads=text_config[architecture.heads_key],
        tied=text_config.get("tie_word_embeddings", False),
        has_input_norm=bool(architecture.input_norm),
    )
    dtype = select_default_dtype(device) if settings.dtype == "auto" else settings.dtype
    template = "" if settings.chat is False else _read_chat_template(files.tokenizer_files)
    if settings.chat is True and not template:
        raise BenchError(f"model.chat=true, but {name} has no chat template. Use model.chat=false.")
    is_qwen_base = settings.chat == "auto" and _matches_qwen_base(files, config["model_type"], template)
    return Checkpoint(
        name=name,
        files=files,
        shape=shape,
        vocabulary_size=text_config["vocab_size"],
        max_sequence_length=text_config[architecture.max_sequence_length_key],
        dtype=dtype,
        chat=bool(template) and not is_qwen_base,
        chat_for_completions=settings.chat is True,
        max_gpu_count=settings.gpus,
        template_has_reasoning_tag=has_reasoning_tag(template),
        has_mislabelled_tokenizer=has_mislabelled_tokenizer(files),
        may_be_chat_model=is_qwen_base and not _is_published_by_qwen(files),
    )


def _get_supported_architecture(model_name: str, config: dict[str, Any]) -> Architecture:
    """Return the architecture of `config`. Raise BenchError if it needs remote code or is quantised."""
    if config.get("auto_map") and config.get("model_type") not in ARCHITECTURES:
        raise BenchError(
            f"{model_name} needs remote code, which is never run. Use one of: {', '.join(ARCHITECTURES)}."
        )
    architecture = get_architecture(config.get("model_type"))
    if config.get("quantization_config"):
        raise BenchError(
            f"{model_name} is quantised, which is not supported. Use the unquantised checkpoint."
        )
    return architecture


def _get_text_config(model_name: str, config: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """Return the language model's part of `config`, with defaults. Raise BenchError if it lacks a size."""
    text_config = {**architecture.config_defaults, **(config.get("text_config") or config)}
    required_keys = (
        architecture.depth_key,
        architecture.heads_key,
        architecture.max_sequence_length_key,
        "vocab_size",
    )
    for key in required_keys:
        if key not in text_config:
            raise BenchError(
                f"config.json of {model_name} has no {key}. Save the model with save_pretrained."
            )
    return text_config


def _read_chat_template(files: ModelFiles) -> str:
    """Return the template's source, or "". As in transformers, chat_template.jinja has priority."""
    if path := files.find_file("chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    return str(read_optional_json(files.find_file("tokenizer_config.json")).get("chat_template") or "")


def _matches_qwen_base(files: ModelFiles, model_type: str, template: str) -> bool:
    """Return whether the files match a Qwen base model, which has a chat template despite being untuned.

    Qwen's base models have <|endoftext|> as EOS, and its tuned models have the end-of-turn token. A fine-tune
    of a base model may keep the base's EOS token, so the template must also be Qwen's default.
    """
    if not model_type.startswith("qwen"):
        return False
    eos_token = read_optional_json(files.tokenizer_files.find_file("tokenizer_config.json")).get("eos_token")
    is_default_template = _is_published_by_qwen(files) or bool(QWEN_DEFAULT_TEMPLATE_PATTERN.search(template))
    return eos_token == "<|endoftext|>" and is_default_template


def _is_published_by_qwen(files: ModelFiles) -> bool:
    return files.is_on_hub and not files.adapter and files.path.lower().startswith("qwen/")
