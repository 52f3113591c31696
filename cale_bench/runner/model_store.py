"""A handle on one model's directory in the store. It computes paths and keys, and never loads the model."""

from dataclasses import dataclass
from pathlib import Path

from cale_bench.engine.checkpoint import Checkpoint
from cale_bench.runner.model_key import compute_model_key
from cale_bench.store.run import sanitize_path_component
from cale_bench.tasks.base import Task
from cale_bench.utils.hashing import compute_digest


@dataclass(frozen=True)
class ModelStore:
    checkpoint: Checkpoint
    output_directory: str  # the `out` setting

    @property
    def directory(self) -> Path:
        return Path(self.output_directory).expanduser() / sanitize_path_component(self.checkpoint.name)

    @property
    def fits_directory(self) -> Path:
        return self.directory / "fits"

    def get_grid_directory(self, dataset_name: str) -> Path:
        return self.directory / sanitize_path_component(dataset_name)

    def compute_protocol_key(self, task: Task) -> str:
        """Return a hash of everything that affects a sample, except its row and its variant."""
        return compute_digest(
            compute_model_key(self.checkpoint, task), task.cache_key, task.prompt_fingerprint
        )
