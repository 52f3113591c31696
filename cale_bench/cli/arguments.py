"""Splits the command line into options, positionals and overrides.

Override values stay text here, because how a value is parsed depends on its setting's type.
"""

from argparse import ArgumentParser
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from cale_bench.config.keys import Overrides, add_override
from cale_bench.config.registry import ROOT_CONFIG, SearchPath
from cale_bench.config.unsupported import OPTION_HINTS, is_hydra_key
from cale_bench.utils.errors import BenchError

DIRECTORY_COMMANDS = ("report", "score")  # their operands are directories, whose paths may contain = or ~


@dataclass(frozen=True)
class Arguments:
    positionals: list[str]  # a command and its operands
    overrides: Overrides
    search_path: SearchPath
    show_config: bool
    resolve_interpolations: bool
    show_help: bool
    show_version: bool


class RaisingArgumentParser(ArgumentParser):
    """Raises BenchError where ArgumentParser would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise BenchError(f"{message}. Settings are written key=value; see cale-bench --help.")


def parse_arguments(argv: list[str]) -> Arguments:
    _reject_unsupported_options(argv)
    options = _create_parser().parse_intermixed_args(argv)
    if options.cfg not in (None, "job"):
        raise BenchError(f"--cfg {options.cfg} does not apply, as there is no hydra node. Use --cfg job.")
    if options.resolve and not options.cfg:
        raise BenchError("--resolve is an option of --cfg job. Add that, or leave --resolve out.")
    positionals, overrides = _split_items(options.items)
    return Arguments(
        positionals=positionals,
        overrides=overrides,
        search_path=_create_search_path(options.config_dir, options.config_path, options.config_name),
        show_config=bool(options.cfg),
        resolve_interpolations=options.resolve,
        show_help=options.help or not argv,
        show_version=options.version,
    )


def _create_parser() -> ArgumentParser:
    parser = RaisingArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("items", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--version", action="store_true")
    # These Hydra options are accepted and ignored, because a sweep always makes a grid.
    parser.add_argument("-m", "--multirun", "-r", "--run", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("-cp", "--config-path", type=Path)
    parser.add_argument("-cn", "--config-name", default=ROOT_CONFIG)
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    return parser


def _reject_unsupported_options(argv: list[str]) -> None:
    """Raise BenchError with a hint if `argv` has a Hydra option that cale-bench does not support."""
    for argument in argv:
        for option_names, hint in OPTION_HINTS.items():
            if argument.partition("=")[0] in option_names:
                raise BenchError(f"{option_names[0]} does not apply to cale-bench. {hint}")


def _split_items(items: list[str]) -> tuple[list[str], Overrides]:
    """Separate the positionals from the `key=value` and `~key` overrides."""
    accepts_directories = any(item in DIRECTORY_COMMANDS for item in items)
    positionals: list[str] = []
    overrides: Overrides = {}
    for item in items:
        key, equals_sign, text = item.partition("=")
        is_override = bool(equals_sign) or key.startswith("~")
        if not is_override or (accepts_directories and _is_directory_path(key)):
            positionals.append(item)
        elif equals_sign and not text:
            raise BenchError(f"{key}= has no value. Give one, or leave the setting out.")
        else:
            add_override(overrides, key, text)
    return positionals, overrides


def _is_directory_path(key: str) -> bool:
    return ("/" in key or key == "~") and not is_hydra_key(key.lstrip("+~"))


def _create_search_path(config_dir: Path | None, config_path: Path | None, config_name: str) -> SearchPath:
    """Return the config search path. Without `config_path`, `config_name` may be the path of a YAML file."""
    path = Path(config_name.removesuffix(".yaml") + ".yaml")
    if config_path is None and config_name != ROOT_CONFIG and path.is_file():
        return SearchPath(config_dir, path.parent, path.stem)
    return SearchPath(config_dir, config_path, config_name)
