"""`cale-bench download`: fetches what a run, table or figure needs, and prints the status of each item."""

import sys

from cale_bench.api.downloads import list_downloads
from cale_bench.cli.arguments import Arguments
from cale_bench.cli.commands.common import resolve_command_type
from cale_bench.config.composer import Composer
from cale_bench.config.experiments import create_composers, enter_input_directory
from cale_bench.utils.errors import BenchError

SELECTION_KEYS = {"model", "dataset", "table", "figure"}  # at least one is required


def run_download_command(arguments: Arguments) -> None:
    """Attempt every download, and then raise BenchError if any failed."""
    failed_names = []
    for composer in create_composers(arguments.overrides, arguments.search_path):
        _validate_arguments(arguments, composer)
        with enter_input_directory(composer):
            for name, download in list_downloads(composer, resolve_command_type(composer)).items():
                try:
                    download()
                    print(f"ready: {name}", flush=True)
                except BenchError as error:
                    print(f"missing: {name}: {error}", file=sys.stderr)
                    failed_names.append(name)
    if failed_names:
        raise BenchError(
            f"could not fetch: {', '.join(failed_names)}. The rest is kept; run this again to finish."
        )


def _validate_arguments(arguments: Arguments, composer: Composer) -> None:
    if arguments.positionals[1:] or SELECTION_KEYS.isdisjoint(composer.overrides):
        raise BenchError("download takes model=NAME, dataset=NAME, table=NAME or figure=NAME, as a run does.")
    if "dry_run" in composer.explicit_overrides:
        raise BenchError("download has no dry run. Leave out dry_run=, or the word download.")
