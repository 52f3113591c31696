"""Workarounds for crashes and hangs of the Hugging Face hub client: invalid timeouts and stale locks."""

import math
import os
import sys

from cale_bench.utils.locking import hold_flock_if_supported

TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
DEFAULT_TIMEOUT_SECONDS = 10  # the client's default for both
MAX_TIMEOUT_SECONDS = 24 * 86_400  # poll() takes milliseconds as a 32-bit integer, which holds 24.8 days


def limit_hub_timeouts() -> None:
    """Rewrite each timeout variable as a valid integer of seconds. Child processes inherit the result.

    huggingface_hub parses the variables with `int` when it is imported, so this must run before that import.
    If the caller has already imported it, its constants are updated too.
    """
    for variable in TIMEOUT_VARIABLES:
        if variable not in os.environ:
            continue
        seconds = _parse_timeout(os.environ[variable])
        if os.environ[variable] == str(seconds):
            continue
        os.environ[variable] = str(seconds)
        if constants := sys.modules.get("huggingface_hub.constants"):
            setattr(constants, variable, seconds)


def replace_hub_download_lock() -> None:
    """Prevent a killed download from blocking the next one on a file system without flock.

    Without flock, the client's lock is a marker file that only the host that created it can clear. Skipping
    the lock is safe: it only saves bandwidth, since each process downloads to a separate temporary file.
    """
    from huggingface_hub import file_download

    vars(file_download)["WeakFileLock"] = hold_flock_if_supported


def _parse_timeout(text: str) -> int:
    """Return `text` rounded up and capped at MAX_TIMEOUT_SECONDS, or the default if it is not positive."""
    try:
        seconds = float(text)
    except ValueError:
        return DEFAULT_TIMEOUT_SECONDS
    if seconds > 0:
        return math.ceil(min(seconds, MAX_TIMEOUT_SECONDS))
    return DEFAULT_TIMEOUT_SECONDS
