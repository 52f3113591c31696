"""Reads the splits of a hub dataset at one known commit, or from their copies in data_dir."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from cale_bench.models.hub import replace_hub_download_lock
from cale_bench.tasks.data.sources import Record, get_local_split_path, read_columns
from cale_bench.utils.download import make_download_error
from cale_bench.utils.files import get_cache_directory, write_atomically
from cale_bench.utils.hashing import compute_digest


@dataclass(frozen=True)
class HubSplitRecords:
    records: dict[str, list[Record]]  # by split name
    revisions: dict[str, str]  # hub id to commit; empty for data_dir, whose origin is unknown


@dataclass(frozen=True, kw_only=True)
class HubDataset:
    """A dataset on the Hugging Face hub. Each split is cached as a Parquet file that has only `columns`."""

    hub_id: str
    pinned_commit: str | None  # None: the commit of main at the first download
    local_name: str  # its subdirectory in data_dir
    columns: tuple[str, ...]

    def read_splits(self, split_names: Sequence[str], data_dir: Path | None) -> HubSplitRecords:
        if data_dir:
            paths = {name: get_local_split_path(data_dir, self.local_name, name) for name in split_names}
            revisions = {}
        else:
            commit = self._fetch_splits(split_names)
            paths = {name: self._get_cache_path(commit, name) for name in split_names}
            revisions = {self.hub_id: commit}
        records = {name: read_columns(path, self.columns) for name, path in paths.items()}
        return HubSplitRecords(records, revisions)

    def _fetch_splits(self, split_names: Sequence[str]) -> str:
        """Cache the splits and return their commit. A cache hit needs neither the hub nor `datasets`."""
        if self.pinned_commit:
            return self._fetch_commit(self.pinned_commit, split_names)
        ref_path = self._cache_directory / "main"
        if ref_path.exists():
            return self._fetch_commit(ref_path.read_text(), split_names)
        commit = self._download_splits("main", split_names)
        write_atomically(ref_path, commit)
        return commit

    def _fetch_commit(self, commit: str, split_names: Sequence[str]) -> str:
        if all(self._get_cache_path(commit, name).exists() for name in split_names):
            return commit
        return self._download_splits(commit, split_names)

    def _download_splits(self, revision: str, split_names: Sequence[str]) -> str:
        """Cache `columns` of each split at `revision`, and return the commit that it resolved to.

        If a request fails, `load_dataset(hub_id, revision=...)` ignores `revision` and returns the version
        that it cached last. So it is given a snapshot, whose directory is named by its commit.
        """
        import datasets
        from huggingface_hub import snapshot_download

        buffers = {name: BytesIO() for name in split_names}
        replace_hub_download_lock()
        try:
            snapshot_directory = snapshot_download(self.hub_id, repo_type="dataset", revision=revision)
            # A private cache, since without flock a killed process leaves a shared one locked.
            with TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory:
                for name, buffer in buffers.items():
                    dataset = datasets.load_dataset(snapshot_directory, split=name, cache_dir=cache_directory)
                    dataset.select_columns(list(self.columns)).to_parquet(buffer)
        except Exception as error:  # both libraries propagate HTTP client errors that share no base class
            raise make_download_error(f"{self.hub_id} at {revision}", error) from error
        commit = Path(snapshot_directory).name
        for name, buffer in buffers.items():
            write_atomically(self._get_cache_path(commit, name), buffer.getvalue())
        return commit

    @property
    def _cache_directory(self) -> Path:
        return get_cache_directory() / "datasets" / self.hub_id

    def _get_cache_path(self, commit: str, split_name: str) -> Path:
        return self._cache_directory / commit / f"{split_name}-{compute_digest(self.columns)}.parquet"
