"""Setting checks and `--cfg job` output that several commands share."""

from collections.abc import Collection, Sequence

from cale_bench.cli.arguments import Arguments
from cale_bench.config.composer import Composer
from cale_bench.config.grids import describe_grids
from cale_bench.config.keys import OUTPUT_KEYS
from cale_bench.config.registry import OUTPUT_GROUPS
from cale_bench.runner.spec import Grid
from cale_bench.utils.errors import BenchError

# The settings of conf/config.yaml that have no effect on each type of command.
IGNORED_KEYS_BY_COMMAND_TYPE = {
    "run": OUTPUT_KEYS,
    "table": ("figure", "format"),
    "figure": ("published", "format"),
}


def resolve_command_type(composer: Composer) -> str:
    """Return "table", "figure" or "run". Raise BenchError if an override has no effect on that command."""
    command_type = next((group for group in OUTPUT_GROUPS if group in composer.overrides), "run")
    reject_ignored_keys(composer, IGNORED_KEYS_BY_COMMAND_TYPE[command_type], f"a {command_type}")
    return command_type


def reject_ignored_keys(composer: Composer, ignored_keys: Collection[str], command_name: str) -> None:
    """Raise BenchError if the command line sets one of `ignored_keys`.

    An experiment file may set them, because it may also be used with other commands.
    """
    for key in composer.explicit_overrides:
        if key in ignored_keys and not (composer.snapshot and key in composer.snapshot.overrides):
            raise BenchError(f"{key}= is not a setting of {command_name}. Leave it out.")


def print_config(arguments: Arguments, grids: Sequence[Grid]) -> None:
    """Print every setting of every cell, for `--cfg job`."""
    print(describe_grids(grids, resolve=arguments.resolve_interpolations), end="")
