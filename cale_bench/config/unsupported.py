"""Hydra's features that do not apply here, each with its equivalent. Imports no Hydra."""

import re

from cale_bench.utils.errors import BenchError

_OUTPUT_HINT = "Use out= for runs, and results= for tables and figures."
_LOGGING_HINT = "Progress goes to stderr, so redirect that."
# By the first word after `hydra.` or `hydra/`.
_HINTS = {
    "launcher": "Use cluster=slurm for Slurm, or workers=N for this machine's GPUs.",
    "sweeper": "Commas, range(), choice() and glob() make a grid, and tune: searches on validation rows.",
    "run": _OUTPUT_HINT,
    "sweep": _OUTPUT_HINT,
    "output": _OUTPUT_HINT,
    "output_subdir": _OUTPUT_HINT,
    "job": "Cells share one process and its working directory. " + _OUTPUT_HINT,
    "searchpath": "Use --config-dir DIR.",
    "job_logging": _LOGGING_HINT,
    "hydra_logging": _LOGGING_HINT,
    "verbose": _LOGGING_HINT,
    "callbacks": "Call cale_bench.evaluate from a script of your own.",
}
# Settings that are accepted with these values, because they describe the default behaviour.
_REDUNDANT_SETTINGS = {"hydra.mode": ("multirun", "run"), "hydra.job.chdir": ("false",)}
OPTION_HINTS = {
    ("--info", "-i"): "Use --cfg job for the settings, and `cale-bench list` for the names.",
    ("--package", "-p"): "--cfg job prints every package.",
    ("--hydra-help",): "Use --help.",
    ("--shell-completion", "-sc"): "`cale-bench list` shows the names.",
    ("--experimental-rerun",): "Use +experiment=FILE with a file from OUT/experiments.",
}


def is_hydra_key(key: str) -> bool:
    return bool(re.match(r"hydra($|[./])", key))


def check_hydra_setting(key: str, text: str, origin: str = "") -> None:
    """Raise a BenchError unless `key=text` is in _REDUNDANT_SETTINGS. `origin` is the file that sets it."""
    if text.lower() in _REDUNDANT_SETTINGS.get(key, ()):
        return
    feature = re.split(r"[./@]", f"{key}.")[1]
    location = f" in {origin}" if origin else ""
    raise BenchError(f"{key}{location} does not apply to cale-bench. {_HINTS.get(feature, 'Leave it out.')}")
