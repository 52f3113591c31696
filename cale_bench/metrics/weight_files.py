"""Fetches a scorer's weight files and checks that they can be loaded, without keeping them in memory."""

import pickle
from importlib.metadata import version
from pathlib import Path
from zipfile import is_zipfile

from huggingface_hub import is_offline_mode
from safetensors import SafetensorError, safe_open

from cale_bench.metrics import legacy_weights
from cale_bench.models.files import ModelFiles, read_shard_names
from cale_bench.utils.errors import BenchError, summarize_error
from cale_bench.utils.files import read_json, write_atomically
from cale_bench.utils.hashing import compute_cached_file_digest, get_cache_path

# The papers' scorers predate safetensors. This is the order in which transformers looks for weights.
WEIGHT_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
INDEX_SUFFIX = ".index.json"

HEADER_BYTES = 64
LFS_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/"
ZIP_PREFIX = b"PK\x03\x04"
LEGACY_MAGIC_NUMBER = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # in the file's first pickle
CONVERSION_HINT = (
    "If you trust it, copy the model to a directory, read each .bin file with "
    "torch.load(path, weights_only=False), write back only its tensors with torch.save, "
    "and use that directory as the scorer."
)


def fetch_weight_files(files: ModelFiles) -> list[Path]:
    """Return the files that `from_pretrained` would read from `files.directory`: one file, or every shard."""
    if configured_name := read_json(files.directory / "config.json").get("transformers_weights"):
        names = [configured_name]
    else:
        names = [name + suffix for name in WEIGHT_FILE_NAMES for suffix in ("", INDEX_SUFFIX)]
    for name in names:
        if path := files.find_file(name):
            return _fetch_shards(files, path) if name.endswith(INDEX_SUFFIX) else [path]
    raise _create_missing_file_error(files, " or ".join(names))


def _fetch_shards(files: ModelFiles, index_path: Path) -> list[Path]:
    shard_names = read_shard_names(index_path)
    if not shard_names:
        raise _create_damaged_file_error(files, index_path, "lacks its metadata or weight_map")
    shard_suffix = Path(index_path.name.removesuffix(INDEX_SUFFIX)).suffix
    shard_paths = []
    for name in shard_names:
        if not name.endswith(shard_suffix):
            raise _create_damaged_file_error(files, index_path, f"lists {name}, not a {shard_suffix} file")
        path = files.find_file(name)
        if path is None:
            raise _create_missing_file_error(files, name)
        shard_paths.append(path)
    return shard_paths


def is_trusted_legacy_file(path: Path) -> bool:
    """Return whether `legacy_weights.load_state_dict` would accept `path`. The digest is cached on disk."""
    if path.suffix != ".bin" or _read_header(path).startswith(ZIP_PREFIX):
        return False
    return compute_cached_file_digest(path) == legacy_weights.TRUSTED_SHA256


def check_weight_file(files: ModelFiles, path: Path) -> None:
    """Raise a BenchError unless transformers can read `path` with weights_only=True."""
    header = _read_header(path)
    if header.startswith(LFS_POINTER_PREFIX):
        if files.is_on_hub:
            fix = _format_refetch_hint(files, path)
        else:
            fix = f"Run `git lfs pull` in {files.directory}."
        raise _create_file_error(files, path, "is a Git LFS pointer, not the weights", fix)
    if path.suffix == ".safetensors":
        _check_safetensors_file(files, path)
    elif header.startswith(ZIP_PREFIX):
        _check_zip_file(files, path)
    elif LEGACY_MAGIC_NUMBER in header:
        cause = "is in PyTorch's legacy (non-zip) format, which cannot be loaded safely"
        fix = f"{CONVERSION_HINT} If the file may be damaged: {_format_refetch_hint(files, path)}"
        raise _create_file_error(files, path, cause, fix)
    else:
        raise _create_damaged_file_error(files, path, "is not a PyTorch checkpoint")


def _check_safetensors_file(files: ModelFiles, path: Path) -> None:
    try:
        safe_open(path, framework="numpy")  # checks the header against the file size, and imports no torch
    except SafetensorError as error:
        cause = f"is truncated or damaged ({summarize_error(error)})"
        raise _create_damaged_file_error(files, path, cause) from error


def _check_zip_file(files: ModelFiles, path: Path) -> None:
    """Raise a BenchError unless `torch.load` reads a state dict from `path`.

    Only torch can tell which pickles it accepts. Success is cached, so a later command need not import torch.
    """
    cache_path = get_cache_path(f"torch {version('torch')} {path.resolve()}", [path])
    if cache_path.exists():
        return
    if not is_zipfile(path):
        raise _create_damaged_file_error(files, path, "is truncated or damaged (it has no zip directory)")

    import torch

    try:
        state_dict = torch.load(path, map_location="cpu", weights_only=True, mmap=True)  # reads no tensors
    except pickle.UnpicklingError as error:
        cause = "holds Python objects or pickle opcodes that torch.load refuses with weights_only=True"
        raise _create_file_error(files, path, cause, CONVERSION_HINT) from error
    except Exception as error:  # a damaged archive or pickle raises errors that share no base class
        raise _create_damaged_file_error(files, path, f"cannot be read ({summarize_error(error)})") from error
    if not isinstance(state_dict, dict):
        cause = f"holds a {type(state_dict).__name__}, not a state dict"
        raise _create_file_error(files, path, cause, "Save the model with save_pretrained.")
    write_atomically(cache_path, "")


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEADER_BYTES)


def _format_refetch_hint(files: ModelFiles, path: Path) -> str:
    if files.is_on_hub:
        name = path.relative_to(files.directory)
        return f"Run `hf download {files.path} {name} --revision {files.directory.name} --force-download`."
    return f"Copy or download {path} again."


def _create_file_error(files: ModelFiles, path: Path, cause: str, fix: str) -> BenchError:
    return BenchError(f"{path.name} of {files.path} {cause}.\n{fix}")


def _create_damaged_file_error(files: ModelFiles, path: Path, cause: str) -> BenchError:
    return _create_file_error(files, path, cause, _format_refetch_hint(files, path))


def _create_missing_file_error(files: ModelFiles, name: str) -> BenchError:
    if files.is_on_hub and is_offline_mode():
        return BenchError(
            f"{name} of {files.path} is not cached.\nRun `cale-bench download` with network access."
        )
    return BenchError(f"{files.path} has no {name}.\nUse a complete copy of the model.")
