"""Runs the study's commands and cells on one model."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from cale_bench import evaluate
from cale_bench.cli.main import main
from cale_bench.store.run import Run, sanitize_path_component
from claims.verdicts import Difference, compute_paired_difference


@dataclass(frozen=True)
class ModelStudy:
    """One model with the study's sample sizes.

    The `overrides` of each method are KEY=VALUE pairs, separated by spaces. They override `base_settings`.
    """

    base_settings: dict[str, str]
    results_directory: Path
    run_directories: set[Path] = field(default_factory=set)  # of every cell that `evaluate_cell` has run

    @property
    def model_label(self) -> str:
        return sanitize_path_component(self.base_settings["model"])

    def build_settings(self, overrides: str) -> dict[str, str]:
        return self.base_settings | dict(override.split("=") for override in overrides.split())

    def run_command(self, overrides: str) -> None:
        """Run cale-bench in this process, and exit if it fails."""
        exit_status = main([f"{key}={value}" for key, value in self.build_settings(overrides).items()])
        if exit_status:
            sys.exit(exit_status)

    def build_outputs(self, overrides: str, label_suffix: str = "") -> None:
        """Write the tables or figures that `overrides` select to `results_directory`."""
        self.run_command(
            f"{overrides} results={self.results_directory} label={self.model_label}{label_suffix}"
        )

    def evaluate_cell(self, method: str, overrides: str, decoder: str = "greedy") -> Path:
        """Run one cell unless it is stored, and return its run directory."""
        settings = self.build_settings(overrides)
        model = settings.pop("model")
        dataset = settings.pop("dataset")
        results = evaluate(model, dataset, method, decoder, settings=settings)
        # The results also include the baseline and, if `dataset.prompt` is set, the default prompt's cells.
        matching_results = results[(results["method"] == method) & (results["decoder"] == decoder)]
        prompt = settings.get("dataset.prompt", "default")
        (run_directory,) = {
            directory
            for directory in map(Path, matching_results["folder"])
            if Run.from_directory(directory).record.config.dataset.prompt == prompt
        }
        self.run_directories.update(map(Path, results["folder"]))
        return run_directory

    def measure_gain(self, method: str, overrides: str, metric: str = "em") -> Difference:
        """Return the score of `method` minus that of the unmodified model."""
        method_run = self.evaluate_cell(method, overrides)
        unmodified_run = self.evaluate_cell("none", overrides)
        return compute_paired_difference(method_run, unmodified_run, metric)
