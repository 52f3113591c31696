"""Imports modules of tests/support/, which has the slow reference implementation and the toy datasets."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

REPOSITORY_ROOT = str(Path(__file__).parents[2])


def import_support_module(name: str) -> ModuleType:
    if REPOSITORY_ROOT not in sys.path:
        sys.path.append(REPOSITORY_ROOT)
    return import_module(f"tests.support.{name}")
