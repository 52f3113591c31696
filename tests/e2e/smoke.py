"""`make smoke`: build every table and figure with a tiny model and toy data. It needs no network access."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from cale_bench.config.registry import SearchPath
from tests.support.tiny_checkpoints import save_base_checkpoint, save_chat_checkpoint
from tests.support.toy_data import write_toy_data

SMALL_RUN_SETTINGS = (
    "validation=6 dataset.max_new_tokens=4 model.dtype=float32 "
    "method.steps=2 decoder.needles=1 decoder.lengths=2 decoder.depths=1 decoder.max_length=40"
)
NO_SCORER_SETTINGS = "dataset.bertscore_model=null dataset.factkb_model=null"


def run_make_target(target, model_directory, settings):
    command = ["make", target, f"MODEL={model_directory}", "LIMIT=4", f"ARGS={settings}"]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}, stdout=subprocess.DEVNULL)


def check_output_files(config_group, output_directory, expected_suffixes):
    """Exit unless each config of `config_group` has a non-empty file with each of `expected_suffixes`."""
    for name in SearchPath().list_config_files(config_group):
        suffixes = {path.suffix for path in output_directory.glob(f"{name}_*") if path.stat().st_size > 0}
        if suffixes != expected_suffixes:
            sys.exit(f"{name} was written as {sorted(suffixes)}, but expected {sorted(expected_suffixes)}")
    print(f"Built all {config_group}s.")


def main(directory):
    base_model_directory = directory / "plain"
    base_model_directory.mkdir()
    save_base_checkpoint(base_model_directory)
    model_directory = save_chat_checkpoint(base_model_directory, directory / "tiny")
    data_directory = write_toy_data(directory / "data")
    settings = f"data_dir={data_directory} out={directory / 'runs'} results={directory} {SMALL_RUN_SETTINGS}"

    table_settings = f"{settings} {NO_SCORER_SETTINGS} model.amateur={base_model_directory}"
    run_make_target("tables", model_directory, table_settings)
    check_output_files("table", directory / "tables", {".md", ".csv", ".tex", ".html"})

    run_make_target("figures", model_directory, settings)
    check_output_files("figure", directory / "figures", {".png", ".pdf", ".csv"})


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
