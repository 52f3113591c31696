"""Packages that serve stored results do not load torch, even through another package."""

import subprocess
import sys
import tomllib

import pytest

from tests.support.paths import REPOSITORY_ROOT

SCRIPT = """
import pkgutil, sys
from importlib import import_module

for package_name in sys.argv[1:]:
    package = import_module(package_name)
    for module in pkgutil.walk_packages(package.__path__, f"{package_name}."):
        import_module(module.name)
        assert "torch" not in sys.modules, module.name
        print(module.name)
"""


@pytest.mark.slow
def test_torch_free_packages_do_not_import_torch_transitively():
    pyproject = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    contracts = pyproject["tool"]["importlinter"]["contracts"]
    (packages,) = [contract["source_modules"] for contract in contracts if contract["type"] == "forbidden"]
    result = subprocess.run([sys.executable, "-c", SCRIPT, *packages], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "cale_bench.config.snapshot_writer" in result.stdout.split()
