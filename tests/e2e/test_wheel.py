"""The package as pip builds and installs it, run from an empty directory."""

import os
import subprocess
import sys

import pytest

from tests.support.paths import REPOSITORY_ROOT


@pytest.mark.slow
def test_wheel_includes_configs_data_and_html_assets(tiny_model_directory, tmp_path):
    site_directory = tmp_path / "site"
    working_directory = tmp_path / "empty"
    working_directory.mkdir()
    pip_install = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"
    subprocess.run([*pip_install, "--target", site_directory, REPOSITORY_ROOT], check=True)

    def run_python(*arguments):
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=working_directory,
            env=os.environ | {"PYTHONPATH": str(site_directory)},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert str(site_directory) in run_python("-c", "import cale_bench; print(cale_bench.__file__)")
    assert (site_directory / "cale_bench" / "py.typed").exists()
    assert "cale_fig6" in run_python("-m", "cale_bench", "list")
    settings = f"model={tiny_model_directory}", "dataset=demo", "method=cale_a", "limit=2"
    assert "cale_a" in run_python("-m", "cale_bench", *settings)
    assert "</html>" in run_python("-m", "cale_bench", "report", "format=html")
