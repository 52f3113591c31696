"""`cale-bench ask`: parses one question and a run's settings, and prints each cell's answer."""

from difflib import get_close_matches

from cale_bench.cli.arguments import Arguments
from cale_bench.cli.commands.ask_output import format_question_result
from cale_bench.cli.commands.common import print_config, reject_ignored_keys
from cale_bench.config.composer import Composer
from cale_bench.config.experiments import create_composer, enter_input_directory
from cale_bench.config.grids import build_grids
from cale_bench.config.keys import DELETED, OUTPUT_KEYS, Overrides
from cale_bench.runner.ask import answer_with_grids
from cale_bench.tasks.base import Row
from cale_bench.tasks.data.rows import make_row
from cale_bench.tasks.user.single_question import PLACEHOLDER_FILE_NAME
from cale_bench.utils.errors import BenchError, make_unknown_name_error

TEXT_KEYS = ("question", "context", "answer")
PARALLELISM_KEYS = ("workers", "cluster")
IGNORED_KEYS = ("table", "figure", "dry_run", *OUTPUT_KEYS)
# Used if no dataset is named. `demo` needs no download. `limit` bounds its rows unless `validation` is set.
DEFAULT_FIT_OVERRIDES = {"fit.dataset": "demo", "limit": "32"}


def run_ask_command(arguments: Arguments) -> None:
    row = _parse_row(arguments)
    overrides = {key: text for key, text in arguments.overrides.items() if key not in TEXT_KEYS}
    composer = create_composer(overrides, arguments.search_path, "ask")
    if composer.explicit_overrides.keys() & PARALLELISM_KEYS:
        raise BenchError("ask answers one question, in this process. Leave out workers= and cluster=.")
    reject_ignored_keys(composer, IGNORED_KEYS, "ask")
    grid_overrides = _get_grid_overrides(composer, row)
    with enter_input_directory(composer):
        grids = build_grids(composer, grid_overrides)
        if arguments.show_config:
            print_config(arguments, grids)
            return
        for result in answer_with_grids(grids, row):
            print(format_question_result(result), flush=True)


def _parse_row(arguments: Arguments) -> Row:
    """Return the row that question=, context= and answer= describe. An omitted text is empty."""
    if operands := arguments.positionals[1:]:
        raise BenchError(f'{operands[0]!r} is not a setting. Put text in quotes: question="Who wrote it?".')
    for key, text in arguments.overrides.items():
        if key in TEXT_KEYS:
            _validate_text(key, text)
        elif get_close_matches(key, TEXT_KEYS, cutoff=0.8):
            raise make_unknown_name_error("setting", key, TEXT_KEYS)
    question, context, answer = (
        arguments.overrides.get(key, "").replace("\r\n", "\n").strip() for key in TEXT_KEYS
    )
    if not question:
        raise BenchError('no question was given. Pass question="..." and context="...".')
    return make_row(question, context, [answer], "typed")


def _validate_text(key: str, text: str) -> None:
    if text.startswith(DELETED):
        raise BenchError(f"~{key} removes nothing, because no file sets {key}. Leave it out.")
    # Python decodes each invalid byte of an argument to a lone surrogate.
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise BenchError(
            f"{key}= contains bytes that are not UTF-8. Convert the text, for example with iconv."
        )


def _get_grid_overrides(composer: Composer, row: Row) -> Overrides:
    """Return the overrides without an experiment's workers= and cluster=, and with a default dataset."""
    overrides = {key: text for key, text in composer.overrides.items() if key not in PARALLELISM_KEYS}
    if overrides.get("dataset.length") == "gold" and not row.answers[0]:
        raise BenchError("dataset.length=gold needs an answer. Pass answer=..., or dataset.length=free.")
    if overrides.get("dataset", DELETED) != DELETED:
        return overrides
    if overrides.get("dataset.shots", "0") != "0":
        raise BenchError("dataset.shots needs a dataset to draw demonstrations from. Pass dataset=NAME.")
    if "fit.dataset" not in overrides:
        overrides = DEFAULT_FIT_OVERRIDES | overrides
    return overrides | {"dataset": PLACEHOLDER_FILE_NAME}
