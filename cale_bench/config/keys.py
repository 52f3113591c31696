"""The keys of overrides, and which of them hold literal text or affect no result. Imports no Hydra."""

from cale_bench.config.unsupported import check_hydra_setting, is_hydra_key

type Overrides = dict[str, str]  # each value is written as on the command line

DELETED = "\0"  # the value of `~key`. No command-line argument can hold it
DATA_VARIABLE = "CALE_BENCH_DATA"  # the default of `data_dir` reads it
PROMPT_KEYS = ("dataset.template", "dataset.template_no_context", "dataset.system")
OUTPUT_KEYS = ("results", "label", "published", "format")  # of tables, figures and reports
# These control where and how a command runs, and not its results.
_EXECUTION_KEYS = ("out", "results", "dry_run", "device", "workers", "batch_tokens", "kv_gb", "model.gpus")


def add_override(overrides: Overrides, key: str, text: str, origin: str = "") -> None:
    """Add `key=text`, where `key` may have one of Hydra's prefixes. A key is set whether or not it exists."""
    name = key.lstrip("+~")
    if is_hydra_key(name):
        check_hydra_setting(name, text, origin)
    else:
        overrides[name] = DELETED + text if key.startswith("~") else text


def list_output_directories(overrides: Overrides) -> list[str]:
    texts = [overrides[key] for key in ("out", "results") if key in overrides]
    return [text for text in texts if not text.startswith(DELETED)]


def get_group(key: str) -> str:
    return key.partition(".")[0]


def get_setting_key(key: str) -> str:
    """Return dataset.columns for dataset.columns.question."""
    return ".".join(key.split(".")[:2])


def is_literal_key(key: str) -> bool:
    """Return whether the command-line value of `key` is literal text, with no sweep or interpolation."""
    return key in PROMPT_KEYS or key == "cluster.setup" or key.startswith("dataset.columns.")


def is_execution_key(key: str) -> bool:
    return key in _EXECUTION_KEYS or get_group(key) == "cluster"
