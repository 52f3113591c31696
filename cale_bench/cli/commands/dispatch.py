"""Maps each command name to its handler.

Handlers import their modules when called, so that `--help` and `list` import neither Hydra nor torch.
"""

from cale_bench.cli.arguments import Arguments
from cale_bench.config.registry import format_config_list


def handle_run(arguments: Arguments) -> None:
    from cale_bench.cli.commands.run import run_experiments

    run_experiments(arguments)


def handle_list(arguments: Arguments) -> None:
    print(format_config_list(arguments.search_path), end="")


def handle_report(arguments: Arguments) -> None:
    from cale_bench.cli.commands.report import run_report_command

    run_report_command(arguments)


def handle_score(arguments: Arguments) -> None:
    from cale_bench.cli.commands.score import run_score_command

    run_score_command(arguments)


def handle_download(arguments: Arguments) -> None:
    from cale_bench.cli.commands.download import run_download_command

    run_download_command(arguments)


def handle_ask(arguments: Arguments) -> None:
    from cale_bench.cli.commands.ask import run_ask_command

    run_ask_command(arguments)


COMMAND_HANDLERS = {
    "ask": handle_ask,
    "download": handle_download,
    "list": handle_list,
    "report": handle_report,
    "score": handle_score,
}
