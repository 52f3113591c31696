"""Runs the `cale-bench` command, either as the installed executable or in the test's process."""

import os
import subprocess
import sys
import warnings
from abc import ABC, abstractmethod
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import yaml

from cale_bench.cli.main import main

MISSING = object()


def write_files(directory, texts_by_path):
    for relative_path, text in texts_by_path.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@dataclass(frozen=True)
class CommandRunner(ABC):
    """In each method, the keyword arguments `environment` are extra environment variables."""

    working_directory: Path

    @abstractmethod
    def _execute_command(self, arguments, environment):
        """Return a `subprocess.CompletedProcess` with the command's output as text."""

    def run_command(self, *arguments, status=0, **environment):
        result = self._execute_command(list(map(str, arguments)), environment)
        assert result.returncode == status, result.stderr
        return result

    def list_cells(self, *arguments, **environment):
        """Return the resolved config of each cell, without running it."""
        output = self.run_command(*arguments, "--cfg", "job", "--resolve", **environment).stdout
        return list(yaml.load_all(output, yaml.CSafeLoader))

    def list_values(self, keys, *arguments, **environment):
        """Return the values of the space-separated dotted `keys` for each cell that has them all."""
        rows = [
            [_get_value(cell, key) for key in keys.split()]
            for cell in self.list_cells(*arguments, **environment)
        ]
        return [tuple(row) if len(row) > 1 else row[0] for row in rows if MISSING not in row]

    def get_error(self, *arguments, **environment):
        """Return stderr, after asserting that the command failed with one line and no other output."""
        result = self.run_command(*arguments, status=2, **environment)
        assert not result.stdout and len(result.stderr.splitlines()) == 1, result.stderr
        return result.stderr


class InstalledCommand(CommandRunner):
    """Starts a subprocess for each command."""

    def _execute_command(self, arguments, environment):
        return subprocess.run(
            [Path(sys.executable).with_name("cale-bench"), *arguments],
            cwd=self.working_directory,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )


class InProcessCommand(CommandRunner):
    """Calls `main`, which avoids the start-up time of a subprocess."""

    def _execute_command(self, arguments, environment):
        with (
            chdir(self.working_directory),
            patch.dict(os.environ, environment),
            redirect_stdout(StringIO()) as stdout,
            redirect_stderr(StringIO()) as stderr,
            # pytest would hide a warning that the installed command prints on stderr.
            warnings.catch_warnings(action="error", category=UserWarning),
        ):
            status = main(arguments)
        return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


def _get_value(node, dotted_key):
    for key in dotted_key.split("."):
        if key not in node:
            return MISSING
        node = node[key]
    return node
