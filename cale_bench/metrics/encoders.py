"""Fetches and loads the encoder models that scorers use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cale_bench.engine.devices.selection import resolve_device
from cale_bench.metrics import legacy_weights
from cale_bench.metrics.weight_files import (
    WEIGHT_FILE_NAMES,
    check_weight_file,
    fetch_weight_files,
    is_trusted_legacy_file,
)
from cale_bench.models.files import ModelFiles
from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import read_json

PINNED_REVISIONS = {"microsoft/deberta-xlarge-mnli": "5b07a9086c1dbb79981ff7b05b4d1ad83b3af51c"}


@dataclass(frozen=True)
class EncoderFiles:
    """An encoder whose files are on disk and have been validated."""

    directory: Path
    version: str  # the hub's commit, or a digest of the directory
    config: dict[str, Any]
    legacy_weights_path: Path | None  # set if the weights are the file that `legacy_weights` trusts


def fetch_encoder(path: str) -> EncoderFiles:
    """Fetch the hub model or directory `path`. Raise a BenchError if a weight file could not be loaded."""
    files = ModelFiles.from_path(path, PINNED_REVISIONS.get(path, "main"), WEIGHT_FILE_NAMES)
    if files.adapter:
        raise BenchError(
            f"{path} is a LoRA adapter. Merge it with peft, and use the merged model as the scorer."
        )
    files.fetch_tokenizer()
    config = read_json(files.directory / "config.json")
    weight_paths = fetch_weight_files(files)
    if len(weight_paths) == 1 and is_trusted_legacy_file(weight_paths[0]):
        return EncoderFiles(files.directory, files.version, config, legacy_weights_path=weight_paths[0])
    for weight_path in weight_paths:
        check_weight_file(files, weight_path)
    return EncoderFiles(files.directory, files.version, config, legacy_weights_path=None)


def has_tokenizer(directory: Path) -> bool:
    """Return whether `directory` has a vocabulary file.

    Without one, transformers silently builds a tokenizer that encodes every text as no tokens.
    """
    return any(any(directory.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model"))


def load_encoder(auto_class: Any, encoder: EncoderFiles, device: str, **config_overrides: Any) -> Any:
    """Load `encoder` on `device` in float32, with an `auto_class` of transformers such as AutoModel."""
    import torch
    from transformers import AutoConfig

    from cale_bench.engine.loading.loader import silence_transformers

    silence_transformers()
    config = AutoConfig.from_pretrained(encoder.directory, trust_remote_code=False, **config_overrides)
    # Transformers 5 would keep the dtype that the weights were saved in; the published scores are float32.
    options = {"config": config, "dtype": torch.float32, "output_loading_info": True}
    if encoder.legacy_weights_path:
        with torch.device("meta"):  # only a concrete class accepts a state_dict instead of a path
            model_class = type(auto_class.from_config(config, trust_remote_code=False))
        state_dict = legacy_weights.load_state_dict(encoder.legacy_weights_path)
        model, loading_info = model_class.from_pretrained(None, state_dict=state_dict, **options)
    else:
        model, loading_info = auto_class.from_pretrained(
            encoder.directory, weights_only=True, trust_remote_code=False, **options
        )
    # The output of a base model's pooler is unused. Any other missing weight would be initialised randomly.
    missing_keys = sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler."))
    if missing_keys:
        raise BenchError(
            f"the checkpoint has no weights for {missing_keys[0]}. Use a model trained for this metric."
        )
    return model.to(resolve_device(device))
