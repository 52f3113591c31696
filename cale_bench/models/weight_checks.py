"""Load-time checks that the model uses the stored weights, all of them and unchanged. Imports no torch."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from cale_bench.models.files import read_shard_names
from cale_bench.utils.errors import BenchError

FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing insert into tensor names.
WRAPPER_PATTERN = re.compile(r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Tensors that cannot affect the next-token logits of a text prompt.
IGNORED_PATTERN = re.compile(
    # Buffers that older code stored, and that transformers now derives from the config.
    r"\.(attn|attention)\.(bias|masked_bias)$"
    r"|(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|causal_mask|_extra_state)$"
    r"|(^|\.)(vision_tower|multi_modal_projector)\."
    # Value heads and draft heads. Not `score`: a classifier's backbone is not a usable language model.
    r"|^(model\.)?(v_head|value_head|medusa_heads?|draft_heads?|mtp)\."
)
BLOCK_PATTERN = re.compile(r"(?<![^.])(?:layers|h)\.(\d+)\.")
EMBEDDING_PATTERN = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|lm_head|embed_out)\.weight$")


class TensorHeader(NamedTuple):
    dtype: str  # as safetensors names it
    shape: list[int]


def list_weight_files(directory: Path) -> list[Path]:
    """Return the files that transformers reads: model.safetensors if it exists, or else the shards."""
    if (path := directory / "model.safetensors").is_file():
        return [path]
    return [directory / name for name in read_shard_names(directory / "model.safetensors.index.json")]


def check_single_copy(model_name: str, directory: Path) -> None:
    """Raise BenchError if `directory` has both model.safetensors and a complete set of shards.

    Saving in shards does not delete an older model.safetensors, and transformers loads that file instead.
    """
    single_path = directory / "model.safetensors"
    index_path = directory / "model.safetensors.index.json"
    if not single_path.is_file() or not index_path.is_file():
        return
    shard_paths = [directory / name for name in read_shard_names(index_path)]
    if shard_paths and single_path not in shard_paths and all(path.is_file() for path in shard_paths):
        raise BenchError(
            f"{model_name} has both {single_path.name} and the shards that {index_path.name} lists, so the "
            "shards would be unused. Remove the outdated copy."
        )


def read_headers(model_name: str, paths: Iterable[Path]) -> dict[str, TensorHeader]:
    """Return each stored tensor's dtype and shape. Raise BenchError if a weight is stored twice."""
    headers: dict[str, TensorHeader] = {}
    locations: dict[str, str] = {}
    for path in paths:
        with safe_open(path, framework="numpy") as file:
            for key in file.keys():  # noqa: SIM118 (not a mapping)
                name = WRAPPER_PATTERN.sub("", key)
                location = f"{key} in {path.name}"
                if name in locations and not IGNORED_PATTERN.search(name):
                    raise BenchError(
                        f"{model_name} stores a weight twice, so one copy would be unused: "
                        f"{locations[name]} and {location}. Save the model again with save_pretrained."
                    )
                locations[name] = location
                tensor = file.get_slice(key)
                headers[key] = TensorHeader(tensor.get_dtype(), tensor.get_shape())
    return headers


def check_dtypes(model_name: str, headers: Mapping[str, TensorHeader]) -> None:
    """Raise BenchError for integer or 8-bit float weights, which transformers casts without their scales."""
    for key in _drop_ignored_keys(headers):
        dtype = headers[key].dtype
        if dtype in FLOAT_DTYPES:
            continue
        module_prefix = key.rpartition(".")[0] + "."
        scale_keys = [
            name
            for name in sorted(headers)
            if name.startswith(module_prefix) and name != key and not name.endswith((".weight", ".bias"))
        ]
        detail = f", and {scale_keys[0]} would be unused" if scale_keys else ""
        raise BenchError(
            f"{model_name} is quantised, which is not supported: {key} has dtype {dtype}{detail}. "
            "Use the unquantised checkpoint."
        )


def check_stored_weights(model_name: str, directory: Path, depth: int) -> None:
    """Raise BenchError if the weights are quantised, or include a block with an index of `depth` or more.

    This reads only the headers, so it also stops a command that would report cached rows and load no model.
    """
    try:
        headers = read_headers(model_name, list_weight_files(directory))
    except (OSError, SafetensorError, BenchError):
        return  # the weights are not downloaded yet, or loading them reports the error
    check_dtypes(model_name, headers)
    _check_unused_keys(model_name, [key for key in headers if _is_beyond_depth(key, depth)])


def _is_beyond_depth(key: str, depth: int) -> bool:
    match = BLOCK_PATTERN.search(key)
    return match is not None and int(match[1]) >= depth


def check_embedding_shapes(model_name: str, headers: Mapping[str, TensorHeader], config: Any) -> None:
    """Raise BenchError unless each stored embedding matrix has the shape [vocab_size, hidden_size].

    Call this before from_pretrained, which crashes when it ties two stored matrices of the wrong shape.
    """
    for key in _drop_ignored_keys(headers):
        shape = headers[key].shape
        if EMBEDDING_PATTERN.search(key) and shape != [config.vocab_size, config.hidden_size]:
            expectation = f"has vocab_size={config.vocab_size} and hidden_size={config.hidden_size}"
            raise _create_shape_error(model_name, key, shape, expectation)


def _create_shape_error(model_name: str, key: str, shape: list[int], expectation: str) -> BenchError:
    return BenchError(
        f"{model_name} stores {key} with shape {shape}, but its config.json {expectation}. "
        "Correct config.json, or save the model again with save_pretrained."
    )


def build_key_mapping(keys: Iterable[str]) -> dict[str, str] | None:
    """Return the key_mapping for from_pretrained that removes wrapper names, or None if there are none."""
    wrapped_keys = [key for key in keys if WRAPPER_PATTERN.search(key)]
    if not wrapped_keys:
        return None
    return {f"^{re.escape(key)}$": WRAPPER_PATTERN.sub("", key) for key in wrapped_keys}


def check_loading_info(model_name: str, loading_info: Mapping[str, Any]) -> None:
    """Raise BenchError if from_pretrained reported mismatched, missing or unexpected keys."""
    if mismatches := sorted(loading_info["mismatched_keys"]):
        key, stored_shape, expected_shape = mismatches[0]
        raise _create_shape_error(model_name, key, list(stored_shape), f"implies {list(expected_shape)}")
    missing_keys = _drop_ignored_keys(loading_info["missing_keys"])  # transformers initialises these randomly
    unused_keys = _drop_ignored_keys(loading_info["unexpected_keys"])
    if missing_keys:
        detail = f", and does not use the stored {_summarize_keys(unused_keys)}" if unused_keys else ""
        raise BenchError(
            f"{model_name} has no weights for {_summarize_keys(missing_keys)}{detail}. "
            "Use a complete causal language model, with the config.json that it was saved with."
        )
    _check_unused_keys(model_name, unused_keys)


def _check_unused_keys(model_name: str, keys: Iterable[str]) -> None:
    if unused_keys := _drop_ignored_keys(keys):
        raise BenchError(
            f"{model_name} has unused weights: {_summarize_keys(unused_keys)}. The model that its "
            "config.json describes has no such parameter. Correct config.json, or remove those weights."
        )


def _drop_ignored_keys(keys: Iterable[str]) -> list[str]:
    """Return the `keys` that do not match IGNORED_PATTERN, sorted."""
    return sorted(key for key in keys if not IGNORED_PATTERN.search(WRAPPER_PATTERN.sub("", key)))


def _summarize_keys(keys: list[str]) -> str:
    return keys[0] if len(keys) == 1 else f"{keys[0]} and {len(keys) - 1} more"
