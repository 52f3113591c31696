"""Downloads files and zip archives from fixed URLs. Content is verified, then written atomically.

A checksum is `sha256:HEX`, or `git:HEX` for the blob id that `git ls-tree` prints.
"""

import hashlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from io import BytesIO
from pathlib import Path
from urllib.request import urlopen
from zipfile import BadZipFile, ZipFile

from cale_bench.utils.errors import BenchError, summarize_error
from cale_bench.utils.files import get_cache_directory, write_atomically

SOCKET_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class RemoteFile:
    url: str
    checksum: str

    def fetch_to_cache(self) -> Path:
        """Return the file's path in the cache. Download it first if it is missing or corrupt."""
        path = get_cache_directory() / "downloads" / f"{self.checksum[-16:]}-{Path(self.url).name}"
        if path.exists() and _has_checksum(path.read_bytes(), self.checksum):
            return path
        content = _download_bytes(self.url)
        _verify_checksum(content, self.checksum, url=self.url, file_name=Path(self.url).name)
        write_atomically(path, content)
        return path


@dataclass(frozen=True, kw_only=True)
class RemoteArchive:
    """A zip archive. It needs either `checksum` or a checksum for each of `members`."""

    url: str
    members: Mapping[str, str | None]  # the name and the checksum of each file to extract
    checksum: str | None = None  # of the archive, which is cached only if this is set

    def extract_members(self, directory: Path) -> None:
        """Write `members` under `directory`. Nothing is written unless all of them are present and valid."""
        if self.checksum:
            archive_content = RemoteFile(self.url, self.checksum).fetch_to_cache().read_bytes()
        else:
            archive_content = _download_bytes(self.url)
        try:
            with ZipFile(BytesIO(archive_content)) as archive:
                contents = {name: archive.read(name) for name in self.members}
        except (BadZipFile, KeyError) as error:
            raise make_download_error(self.url, error) from error
        for name, checksum in self.members.items():
            if checksum:
                _verify_checksum(contents[name], checksum, url=self.url, file_name=name)
        for name, content in contents.items():
            write_atomically(directory / name, content)


def make_download_error(source: str, error: Exception) -> BenchError:
    return BenchError(
        f"could not download {source}: {summarize_error(error)}\n"
        "Check the network, or pass data_dir=DIR to read a local copy."
    )


def _download_bytes(url: str) -> bytes:
    print(f"Downloading {url}", file=sys.stderr)
    try:
        with urlopen(url, timeout=SOCKET_TIMEOUT_SECONDS) as response:
            return bytes(response.read())
    except (OSError, HTTPException) as error:
        raise make_download_error(url, error) from error


def _verify_checksum(content: bytes, checksum: str, *, url: str, file_name: str) -> None:
    if not _has_checksum(content, checksum):
        raise make_download_error(url, ValueError(f"{file_name} has the wrong checksum"))


def _has_checksum(content: bytes, checksum: str) -> bool:
    algorithm, _, expected_digest = checksum.partition(":")
    if algorithm == "git":
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() == expected_digest
    return hashlib.new(algorithm, content).hexdigest() == expected_digest
