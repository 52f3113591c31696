"""Placeholders for the papers' gated models, so that a dry run can estimate their cost without access."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cale_bench.models.files import ModelFiles
from cale_bench.utils.files import get_cache_directory, read_json, write_atomically
from cale_bench.utils.hashing import compute_digest

# Not gated. The instruction-tuned presets use its chat template, and the others set model.chat=false.
TOKENIZER_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class PlaceholderFiles(ModelFiles):
    """A config.json with the model's published sizes, another model's tokenizer, and no weights."""

    @cached_property
    def tokenizer_files(self) -> ModelFiles:
        return ModelFiles.from_path(TOKENIZER_REPOSITORY, "main")


def read_paper_configs() -> dict[str, dict[str, Any]]:
    """Return the entries of config.json that determine each model's size, by hub id."""
    return dict(read_json(Path(__file__).with_name("paper_configs.json")))


def create_placeholder(repository: str) -> PlaceholderFiles | None:
    """Write a placeholder to the cache directory. Return None if `repository` is not a paper's model."""
    config = read_paper_configs().get(repository)
    if config is None:
        return None
    version = compute_digest("placeholder", config)  # it matches no stored run
    directory = get_cache_directory() / "placeholders" / version
    write_atomically(directory / "config.json", json.dumps(config))
    return PlaceholderFiles(repository, directory, version, is_on_hub=False, weight_file_names=())
