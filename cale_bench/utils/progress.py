"""Status messages and progress bars, both on stderr."""

import sys
from typing import NoReturn

from tqdm import tqdm

TERMINAL_REFRESH_SECONDS = 0.2
LOG_FILE_REFRESH_SECONDS = 30  # each refresh makes a log file longer


def log_status(text: str) -> None:
    """Print `text` above any active progress bar."""
    tqdm.write(text, file=sys.stderr)


def create_progress_bar(total: int, unit: str = "outputs") -> tqdm[NoReturn]:
    refresh_seconds = TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else LOG_FILE_REFRESH_SECONDS
    return tqdm(total=total, unit=f" {unit}", mininterval=refresh_seconds, smoothing=0)
