"""Fixtures that run the command in a test's empty directory."""

import pytest

from tests.support.installed_command import InProcessCommand, InstalledCommand


@pytest.fixture
def command(tmp_path):
    return InProcessCommand(tmp_path)


@pytest.fixture
def installed_command(tmp_path):
    """For end-to-end tests, and for tests of what a new process imports."""
    return InstalledCommand(tmp_path)
