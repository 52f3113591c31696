"""Loads a checkpoint's model and tokenizer, installs the optimized layers and runs the load-time checks."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from cale_bench.engine.checkpoint import Checkpoint
from cale_bench.engine.devices.cpu_runtime import configure_cpu_runtime
from cale_bench.engine.devices.device_map import DeviceMap, get_available_devices, infer_device_map
from cale_bench.engine.devices.memory import call_catching_oom, format_bytes, get_free_bytes
from cale_bench.engine.engine import release_caches
from cale_bench.engine.layers.optimized import install_optimized_layers
from cale_bench.engine.loading import lora, parity_check
from cale_bench.engine.loading.fast_path_checks import verify_fast_paths
from cale_bench.engine.model import Model
from cale_bench.engine.tokenization import checks as tokenization_checks
from cale_bench.engine.tokenization.tokenizer import Tokenizer
from cale_bench.models import weight_checks
from cale_bench.models.placeholders import PlaceholderFiles
from cale_bench.utils.errors import BenchError, summarize_error

VOCABULARY_PATTERNS = ("tokenizer.json", "*.model", "vocab.*")


def silence_transformers() -> None:
    """Disable transformers' warnings, and its progress bars unless stderr is a terminal."""
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()


@contextmanager
def _wrap_load_errors(checkpoint: Checkpoint) -> Iterator[None]:
    """Silence transformers, and convert its errors for invalid model files to BenchError."""
    silence_transformers()
    try:
        yield
    except StrictDataclassError as error:
        raise BenchError(
            f"config.json of {checkpoint.name} is invalid: {summarize_error(error.__cause__ or error)}"
        ) from error
    except (OSError, ValueError, SafetensorError) as error:
        raise BenchError(
            f"could not load {checkpoint.name}: {summarize_error(error)}\n"
            "A model needs a tokenizer and complete safetensors weights, and must not need remote code."
        ) from error


def load_hf_tokenizer(checkpoint: Checkpoint) -> Any:
    """Return the transformers tokenizer, after checking that it preserves text and fits vocab_size."""
    directory = checkpoint.files.fetch_tokenizer()
    with _wrap_load_errors(checkpoint):
        try:
            tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        except StrictDataclassError:
            raise
        except Exception as error:  # the tokenizers library raises Exception itself for a malformed file
            if not any(any(directory.glob(pattern)) for pattern in VOCABULARY_PATTERNS):
                raise tokenization_checks.create_missing_tokenizer_error(checkpoint, token_count=0) from error
            raise BenchError(
                f"could not load the tokenizer of {checkpoint.name} ({summarize_error(error)}). "
                "Save it again with save_pretrained."
            ) from error
    tokenization_checks.check_round_trip(checkpoint, tokenizer)
    tokenization_checks.check_tokenizer_class(checkpoint, tokenizer, directory)
    if not isinstance(checkpoint.files, PlaceholderFiles):  # a placeholder has another model's tokenizer
        tokenization_checks.check_token_ids(checkpoint, tokenizer)
    return tokenizer


def _create_dummy_hf_model(
    checkpoint: Checkpoint, device: str, *, text_only: bool = True, **config_overrides: Any
) -> Any:
    """Return the transformers model with random weights. `text_only` omits a multimodal model's encoder."""
    with _wrap_load_errors(checkpoint), torch.device(device):
        config = AutoConfig.from_pretrained(checkpoint.files.directory, trust_remote_code=False)
        if text_only:
            config = config.get_text_config()
        config.update(config_overrides)
        _check_pad_token_id(checkpoint, config.get_text_config())
        return AutoModelForCausalLM.from_config(
            config,
            dtype=getattr(torch, checkpoint.dtype),
            attn_implementation="eager",  # a config may name a kernel to download
            trust_remote_code=False,
        )


def _check_pad_token_id(checkpoint: Checkpoint, config: Any) -> None:
    """Raise BenchError if `config.pad_token_id` is outside the vocabulary.

    GPT-2 and GPT-NeoX accept any value. The other architectures pass it to nn.Embedding, which asserts.
    """
    pad_token_id = getattr(config, "pad_token_id", None)
    if pad_token_id is None or config.model_type in ("gpt2", "gpt_neox"):
        return
    if pad_token_id >= config.vocab_size:
        raise BenchError(
            f"config.json of {checkpoint.name} has pad_token_id={pad_token_id}, which is out of range for "
            f"vocab_size={config.vocab_size}. Correct vocab_size, or set pad_token_id to null."
        )


def load_dummy_model(checkpoint: Checkpoint, device: str, **config_overrides: Any) -> tuple[Model, Tokenizer]:
    """Return the checkpoint's architecture with random weights, or with no weights if `device` is "meta"."""
    hf_tokenizer = load_hf_tokenizer(checkpoint)
    model = Model(_create_dummy_hf_model(checkpoint, device, **config_overrides).eval().requires_grad_(False))
    install_optimized_layers(model)
    verify_fast_paths(model)
    return model, Tokenizer(hf_tokenizer, checkpoint.chat, model.config.eos_token_id)


def load_model(checkpoint: Checkpoint, device: str) -> tuple[Model, Tokenizer]:
    """Load the model onto `device`, or onto up to `checkpoint.max_gpu_count` GPUs that start at it.

    Raise BenchError if the weights exceed the free memory. That is checked before they are downloaded.
    """
    if device == "cpu":
        configure_cpu_runtime()
    if checkpoint.files.adapter:
        lora.require_peft(checkpoint.files.adapter)
    release_caches()
    weight_bytes = sum(weight.nbytes for weight in _create_dummy_hf_model(checkpoint, "meta").parameters())
    devices = get_available_devices(device, checkpoint.max_gpu_count)
    free_bytes = _get_free_bytes_by_device(devices)
    placement = _select_placement(checkpoint, devices, free_bytes, weight_bytes)
    if placement is None:
        raise _create_memory_error(checkpoint, device, weight_bytes, _describe_free_memory(free_bytes))
    model_and_tokenizer = call_catching_oom(partial(_load_and_verify_model, checkpoint, placement))
    if model_and_tokenizer is None:
        cause = f"{', '.join(map(str, devices))} ran out of memory"
        raise _create_memory_error(checkpoint, device, weight_bytes, cause)
    return model_and_tokenizer


def _get_free_bytes_by_device(devices: list[torch.device]) -> dict[torch.device, int]:
    """Return the free memory of those `devices` for which the operating system reports it."""
    free_bytes = {device: get_free_bytes(device) for device in devices}
    return {device: size for device, size in free_bytes.items() if size is not None}


def _select_placement(
    checkpoint: Checkpoint,
    devices: list[torch.device],
    free_bytes: dict[torch.device, int],
    weight_bytes: int,
) -> DeviceMap | torch.device | None:
    """Return the `device_map` argument for from_pretrained, or None if the weights do not fit."""
    if len(devices) > 1:
        return infer_device_map(_create_dummy_hf_model(checkpoint, "meta", text_only=False), free_bytes)
    if free_bytes and weight_bytes > sum(free_bytes.values()):
        return None
    # Resolve the index: transformers loads weights on other threads, whose current GPU may be different.
    return torch.empty(0, device=devices[0]).device


def _describe_free_memory(free_bytes: dict[torch.device, int]) -> str:
    return ", ".join(f"{device} has {format_bytes(size)} free" for device, size in free_bytes.items())


def _create_memory_error(checkpoint: Checkpoint, device: str, weight_bytes: int, cause: str) -> BenchError:
    fix = "a device= with more memory or a smaller model"
    if device != "cpu":
        fix = f"more GPUs with model.gpus=, {fix}"
    if checkpoint.dtype == "float32":
        fix += ", or model.dtype=bfloat16 for half the size"
    return BenchError(
        f"{checkpoint.name} needs {format_bytes(weight_bytes)} for its weights in {checkpoint.dtype}, "
        f"and {cause}. Use {fix}."
    )


def _load_and_verify_model(
    checkpoint: Checkpoint, placement: DeviceMap | torch.device
) -> tuple[Model, Tokenizer]:
    hf_tokenizer = load_hf_tokenizer(checkpoint)
    tokenization_checks.check_embedding_padding(checkpoint, hf_tokenizer)
    hf_model = _load_hf_model(checkpoint, placement)
    if checkpoint.files.adapter:
        hf_model = lora.merge_adapter(hf_model, checkpoint.files.adapter)
    if hasattr(hf_model.base_model, "vision_tower"):
        hf_model.base_model.vision_tower = None  # frees its memory; text prompts do not use it
    model = Model(hf_model.requires_grad_(False))
    tokenizer = Tokenizer(hf_tokenizer, checkpoint.chat, get_eos_ids(hf_model))
    sequences = [tokenizer.encode_plain(text) for text in parity_check.SAMPLE_TEXTS]
    check = parity_check.ParityCheck(model, sequences)  # runs transformers' layers, before they are replaced
    install_optimized_layers(model)
    verify_fast_paths(model)
    check.verify_engine()
    return model, tokenizer


def get_eos_ids(hf_model: Any) -> list[int]:
    """Return the EOS ids of generation_config.json and config.json. No other generation setting is used."""
    eos_ids: list[int] = []
    for config in (hf_model.generation_config, hf_model.config):
        eos_token_id = getattr(config, "eos_token_id", None)
        if isinstance(eos_token_id, list):
            eos_ids.extend(eos_token_id)
        elif eos_token_id is not None:
            eos_ids.append(eos_token_id)
    return eos_ids


def _load_hf_model(checkpoint: Checkpoint, placement: DeviceMap | torch.device) -> Any:
    """Load each weight directly onto its device, so that host memory never holds a GPU's entire model."""
    directory = checkpoint.files.fetch_weights()
    with _wrap_load_errors(checkpoint):
        if not checkpoint.files.is_on_hub:
            weight_checks.check_single_copy(checkpoint.name, directory)
        headers = weight_checks.read_headers(checkpoint.name, weight_checks.list_weight_files(directory))
        weight_checks.check_dtypes(checkpoint.name, headers)
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False).get_text_config()
        weight_checks.check_embedding_shapes(checkpoint.name, headers, config)
        model_and_info: Any = AutoModelForCausalLM.from_pretrained(
            directory,
            dtype=getattr(torch, checkpoint.dtype),
            attn_implementation="eager",  # a config may name a kernel to download
            device_map=placement,
            use_kernels=False,  # on a GPU, transformers would download kernels and replace layers with them
            use_safetensors=True,
            key_mapping=weight_checks.build_key_mapping(headers),
            ignore_mismatched_sizes=True,  # check_loading_info reports a mismatch, with both shapes
            output_loading_info=True,
            trust_remote_code=False,
        )
    hf_model, loading_info = model_and_info
    if getattr(config, "attention_bias", False):
        _zero_missing_attention_biases(hf_model, loading_info)
    weight_checks.check_loading_info(checkpoint.name, loading_info)
    return hf_model


def _zero_missing_attention_biases(hf_model: Any, loading_info: dict[str, Any]) -> None:
    """Set the attention biases that the checkpoint omits to zero, and remove them from "missing_keys".

    ITI's checkpoints enable `attention_bias`, but may store only the biases that they set.
    """
    for key in list(loading_info["missing_keys"]):
        if ".self_attn." in key and key.endswith("_proj.bias"):
            hf_model.get_parameter(key).data.zero_()
            loading_info["missing_keys"].remove(key)
