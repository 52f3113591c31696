"""`make readme`: run the README's commands and code, with the models that they name and a few toy rows."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.paths import REPOSITORY_ROOT
from tests.support.toy_data import write_toy_data

SMALL_RUN_SETTINGS = "limit=3 validation=3"
COMMANDS_WITHOUT_ROWS = ("cale-bench list", "cale-bench report")
SKIPPED_COMMANDS = ("make test", "make test-fast")  # CI runs the tests separately
QUESTIONS_CSV = "question,answer,context\n" + "".join(
    f"Where is tower {number}?,Oslo,Tower {number} is in Oslo.\n" for number in range(10)
)


def limit_row_counts(command, directory):
    """Return `command` with small row counts appended, which override any earlier values."""
    if command == "make demo":
        settings = f"{SMALL_RUN_SETTINGS} out={directory / 'demo'}"
        return shlex.join(["make", "-C", str(REPOSITORY_ROOT), "demo", f"ARGS={settings}"])
    if command.startswith("cale-bench ask"):
        return f"{command} validation=3"
    if command.startswith(COMMANDS_WITHOUT_ROWS):
        return command
    return f"{command} {SMALL_RUN_SETTINGS}"


def list_readme_commands(directory):
    """Return a shell command for each Python block of the README, and for each line of its other blocks."""
    readme = (REPOSITORY_ROOT / "README.md").read_text()
    commands = []
    for language, code in re.findall(r"```(\w*)\n(.*?)```", readme, re.DOTALL):
        if language == "python":
            commands.append(shlex.join([sys.executable, "-c", code]))
            continue
        for line in code.splitlines():
            command = line.partition(" #")[0].strip()
            if command not in SKIPPED_COMMANDS:
                commands.append(limit_row_counts(command, directory))
    return commands


def main(directory):
    (directory / "my-questions.csv").write_text(QUESTIONS_CSV)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "CALE_BENCH_DATA": str(write_toy_data(directory / "data")),
    }
    for command in list_readme_commands(directory):
        print(command, flush=True)
        subprocess.run(
            command, shell=True, check=True, cwd=directory, env=environment, stdout=subprocess.DEVNULL
        )


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
