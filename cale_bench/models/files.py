"""Locates a model's files on the hub or in a local directory, and identifies their exact version."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, is_offline_mode

from cale_bench.models.hub import replace_hub_download_lock
from cale_bench.utils.errors import BenchError, summarize_error
from cale_bench.utils.files import get_cache_directory, read_json, write_atomically
from cale_bench.utils.hashing import compute_cached, compute_digest, compute_file_digest

PRELOADED_NAME_PREFIX = "loaded-"  # for the name of a model that the caller passed as an object
MODEL_SUFFIXES = {".safetensors", ".json", ".jinja", ".model", ".txt"}
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLE_REFUSAL_MESSAGE = (
    "Pickled language models are never read: if you trust one, load it and call save_pretrained."
)


class AccessDeniedError(BenchError):
    """The repository exists on the hub, but the user has no permission to download it."""


@dataclass(frozen=True)
class ModelFiles:
    """The location and version of a model's files.

    Models are loaded from `directory`, so loading makes no network request once the files are fetched.
    """

    path: str  # a hub id or a local directory
    directory: Path
    version: str  # the hub's commit hash, or a digest of the directory's contents
    is_on_hub: bool
    weight_file_names: tuple[str, ...]  # the accepted names, in order of preference
    adapter: ModelFiles | None = None  # a LoRA adapter for these weights, which `version` then covers too

    @classmethod
    def from_path(
        cls, path: str, revision: str, weight_file_names: tuple[str, ...] = ("model.safetensors",)
    ) -> ModelFiles:
        """Locate the model at `path`. For a LoRA directory, return its base model with `adapter` set."""
        directory = Path(path).expanduser()
        if not (directory / ADAPTER_CONFIG).is_file():
            return cls._locate_base_model(path, revision, weight_file_names)
        lora_config = _read_lora_config(directory)
        base_revision = lora_config.get("revision") or revision
        try:
            base_files = cls._locate_base_model(
                lora_config["base_model_name_or_path"], base_revision, weight_file_names
            )
        except BenchError as error:
            raise BenchError(
                f"{error}\nThat is the base_model_name_or_path in {directory / ADAPTER_CONFIG}."
            ) from error
        adapter = cls._from_directory(directory, MODEL_SUFFIXES, (ADAPTER_WEIGHTS,))
        return replace(
            base_files, version=compute_digest(base_files.version, adapter.version), adapter=adapter
        )

    @classmethod
    def _locate_base_model(cls, path: str, revision: str, weight_file_names: tuple[str, ...]) -> ModelFiles:
        """Treat `path` as a local directory if it has a config.json, and otherwise as a hub id."""
        directory = Path(path).expanduser()
        if (directory / ADAPTER_CONFIG).is_file():  # transformers would load that adapter too
            raise BenchError(
                f"{path} contains an adapter, so it cannot be a base model. "
                "Keep the adapter and the base model in separate directories."
            )
        if (directory / "config.json").is_file():
            weight_suffixes = {Path(name).suffix for name in weight_file_names}
            if not any(file.suffix in weight_suffixes for file in directory.iterdir()):
                raise BenchError(f"{path} has no .safetensors weights. {PICKLE_REFUSAL_MESSAGE}")
            return cls._from_directory(directory, MODEL_SUFFIXES | weight_suffixes, weight_file_names)
        if directory.is_absolute() or path.startswith("."):
            raise BenchError(
                f"there is no config.json in {path}. Specify a directory written by save_pretrained."
            )
        config_path = _download_file(path, "config.json", revision)
        if not config_path:
            raise BenchError(
                f"{path} has no config.json on the hub. Specify a transformers checkpoint, "
                "or download a LoRA adapter and specify its directory."
            )
        return cls(
            path=path,
            directory=config_path.parent,
            version=config_path.parent.name,
            is_on_hub=True,
            weight_file_names=weight_file_names,
        )

    @classmethod
    def _from_directory(
        cls, directory: Path, hashed_suffixes: set[str], weight_file_names: tuple[str, ...]
    ) -> ModelFiles:
        return cls(
            path=str(directory),
            directory=directory,
            version=_hash_directory(directory, hashed_suffixes),
            is_on_hub=False,
            weight_file_names=weight_file_names,
        )

    @property
    def tokenizer_files(self) -> ModelFiles:
        """The adapter's files if they include a tokenizer, and otherwise these files.

        An adapter may have been trained with a different chat template than its base model has.
        """
        if self.adapter and self.adapter.find_file("tokenizer_config.json"):
            return self.adapter
        return self

    def find_file(self, name: str) -> Path | None:
        """Return the local path of file `name`, after any download, or None if the model lacks it."""
        if self.is_on_hub:
            commit = self.directory.name  # the hub's cache names a snapshot directory by its commit
            return _download_file(self.path, name, commit)
        path = self.directory / name
        return path if path.is_file() else None

    def fetch_tokenizer(self) -> Path:
        """Download the tokenizer's files if necessary, and return their directory."""
        with ThreadPoolExecutor() as executor:
            list(executor.map(self.tokenizer_files.find_file, TOKENIZER_FILES))
        return self.tokenizer_files.directory

    def fetch_weights(self) -> Path:
        """Download one copy of the weights if necessary, and return their directory.

        Repositories often have several copies. The first of `weight_file_names` that exists is used, as a
        single file or as shards.
        """
        self.find_file("generation_config.json")
        for name in self.weight_file_names:
            if self.find_file(name) or self._fetch_shards(name):
                return self.directory
        problem = f"{self.path} has no {self.weight_file_names[0]}, as a single file or in shards"
        if is_offline_mode() and self.is_on_hub:
            raise BenchError(f"{problem}, in the cache. Run `cale-bench download` with network access.")
        raise BenchError(f"{problem}. {PICKLE_REFUSAL_MESSAGE}")

    def _fetch_shards(self, weight_file_name: str) -> bool:
        """Download the shards of `weight_file_name`. Return whether all exist and have its suffix."""
        index_path = self.find_file(f"{weight_file_name}.index.json")
        shard_names = read_shard_names(index_path) if index_path else []
        if not shard_names:
            return False
        suffix = Path(weight_file_name).suffix
        return all(name.endswith(suffix) and self.find_file(name) for name in shard_names)


def read_shard_names(index_path: Path) -> list[str]:
    """Return the files that a weight index lists, or none if it lacks an entry that transformers reads."""
    match read_json(index_path):
        case {"metadata": dict(), "weight_map": dict(weight_map)}:
            return sorted(set(map(str, weight_map.values())))
    return []


def _read_lora_config(directory: Path) -> dict[str, Any]:
    """Return the contents of adapter_config.json. Raise BenchError if the adapter cannot be merged."""
    config_path = directory / ADAPTER_CONFIG
    config: dict[str, Any] = read_json(config_path)
    # `layer_replication` adds blocks, and `megatron_config` makes peft import a module that the file names.
    if config.get("peft_type") != "LORA" or config.get("layer_replication") or config.get("megatron_config"):
        raise BenchError(
            f"{directory} is not a plain LoRA adapter. Merge it with peft, and specify the merged model."
        )
    if not config.get("base_model_name_or_path"):
        raise BenchError(
            f"{config_path} specifies no base model. Set base_model_name_or_path to a hub id or a directory."
        )
    if any(directory.glob("model*.safetensors")):
        raise BenchError(
            f"{directory} contains both a model and an adapter. Move one of them to another directory."
        )
    if not (directory / ADAPTER_WEIGHTS).is_file():
        raise BenchError(f"{directory} has no {ADAPTER_WEIGHTS}. {PICKLE_REFUSAL_MESSAGE}")
    return config


def _download_file(repository: str, name: str, revision: str) -> Path | None:
    """Return the path of file `name` in the hub's cache, after any download, or None if it does not exist.

    The hub's client requests a missing file on every call, which fails without a network, so a marker file
    records the absence. config.json gets no marker: it alone is requested at a branch instead of a commit.
    """
    absence_marker = get_cache_directory() / "absent" / compute_digest(repository, name, revision)
    if absence_marker.exists():
        return None
    replace_hub_download_lock()
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except hub_errors.GatedRepoError as error:
        raise _create_access_error(repository, name, error) from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise BenchError(
            f"{repository} is neither a local directory nor a hub model that you can access. "
            "Check the name; for a private model, run `hf auth login` or set HF_TOKEN."
        ) from error
    except hub_errors.LocalEntryNotFoundError as error:
        cause = error.__cause__ or error
        # A mirror's response, or one to a token with too narrow a scope, has no X-Error-Code header.
        if isinstance(cause, hub_errors.HfHubHTTPError):
            if cause.response.status_code == HTTPStatus.FORBIDDEN:
                raise _create_access_error(repository, name, cause) from error
            if cause.response.status_code == HTTPStatus.NOT_FOUND and name != "config.json":
                write_atomically(absence_marker, "")
        if name != "config.json" and (absence_marker.exists() or is_offline_mode()):
            return None
        raise BenchError(
            f"cannot download {name} from {repository}: {summarize_error(cause)}\n"
            "Check the network, or specify a local directory."
        ) from error
    except hub_errors.EntryNotFoundError:
        if name != "config.json":
            write_atomically(absence_marker, "")
        return None
    except hub_errors.HfHubHTTPError as error:
        if error.response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise _create_access_error(repository, name, error) from error
        raise BenchError(
            f"the hub refused {repository} at {revision} ({summarize_error(error)}). "
            "Check the name and your access (`hf auth login`), or specify a local directory."
        ) from error


def _create_access_error(repository: str, name: str, error: hub_errors.HfHubHTTPError) -> AccessDeniedError:
    cause = f"HTTP {error.response.status_code}"
    # The server's message may name a token's missing scope. For a gated model it would repeat the URL.
    if error.server_message and not isinstance(error, hub_errors.GatedRepoError):
        cause += f": {error.server_message.splitlines()[0]}"
    return AccessDeniedError(
        f"cannot download {name} from {repository} ({cause}). Request access at "
        f"https://huggingface.co/{repository}, then run `hf auth login` or set HF_TOKEN."
    )


def _hash_directory(directory: Path, suffixes: set[str]) -> str:
    """Return a digest of the files in `directory` that have one of `suffixes`.

    Reading weights is slow, so the digest is cached until a file's size or timestamps change.
    """
    files = sorted(path for path in directory.iterdir() if path.suffix in suffixes and path.is_file())
    return compute_cached(
        str(directory.resolve()),
        files,
        lambda: compute_digest([(path.name, compute_file_digest(path)) for path in files]),
    )
