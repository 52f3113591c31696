"""The fit interface, used by a method and a decoder that the package has no knowledge of."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from cale_bench import Decoder, Edit, Method, Site, load_cell
from cale_bench.core.fit import FitCost, FitInputs
from cale_bench.core.fitted_fields import fitted_field
from cale_bench.store.run import find_runs
from tests.support.installed_command import write_files

ROW_COUNT = 10
FOLD_COUNT = 5
PASSES_PER_ROW = 1000  # the cost that the components report to a dry run

# The spies record calls. No result depends on them, so they are excluded from the components' cache keys.
__cale_bench_ignore__ = ["SPIES"]
SPIES = SimpleNamespace(fit=Mock(), measure=Mock(), unrelated_hook=Mock())


def measure_prompt_lengths(runner, task, rows):
    for row in rows:
        SPIES.measure(row.id)
        prompt, _ = runner.encode_prompts(task, row, include_no_context=False)
        yield row, len(prompt)


@dataclass(frozen=True, kw_only=True)
class PromptLengthFit:
    """A fit for a method or a decoder: the mean number of prompt tokens in the fitting rows."""

    strength: float
    mean_length: float = fitted_field(0.0)

    def get_fit_inputs(self):
        return FitInputs(uses_validation_rows=True)

    def fit(self, data):
        SPIES.fit([row.id for row in data.rows])
        lengths = data.measure_rows("prompt-length-1", measure_prompt_lengths, data.rows)
        fitted = replace(self, mean_length=fmean(lengths))
        data.record_fit(
            fitted, data.rows, f"mean length of {len(lengths)} prompts", length=fitted.mean_length
        )
        return fitted

    def estimate_fit(self, estimator):
        estimator.add_cost(
            "prompt-length", lambda: FitCost(batched_passes=PASSES_PER_ROW * len(estimator.rows))
        )
        return replace(self, mean_length=1.0)


@dataclass(frozen=True, kw_only=True)
class FittedMethod(PromptLengthFit, Method):
    def edit(self, model):
        assert self.mean_length > 0, "the method was not fitted"
        factor = self.strength * self.mean_length
        return Edit({(Site.BLOCK_OUTPUT, 1): lambda hidden, state: factor * hidden})


@dataclass(frozen=True, kw_only=True)
class FittedDecoder(PromptLengthFit, Decoder):
    def scores(self, *streams):
        assert self.mean_length > 0, "the decoder was not fitted"
        return self.strength * self.mean_length * streams[0]


@dataclass(frozen=True, kw_only=True)
class UnrelatedHooks:
    """A user's members whose names resemble those of the fit interface. There is no fitted field."""

    strength: float
    fit_inputs: int = 1
    search_grid: int = 1

    def fit(self, *arguments):
        SPIES.unrelated_hook("fit")

    def validate_fit(self, *arguments):
        SPIES.unrelated_hook("validate_fit")

    def estimate_fit(self, *arguments):
        SPIES.unrelated_hook("estimate_fit")


@dataclass(frozen=True, kw_only=True)
class UnfittedMethod(UnrelatedHooks, Method):
    def edit(self, model):
        return Edit({(Site.BLOCK_OUTPUT, 1): lambda hidden, state: self.strength * hidden})


@dataclass(frozen=True, kw_only=True)
class UnfittedDecoder(UnrelatedHooks, Decoder):
    def scores(self, *streams):
        return self.strength * streams[0]


@pytest.fixture(params=["method", "decoder"])
def group(request):
    return request.param


@pytest.fixture
def run_component(tiny_cli, tmp_path, group):
    """A function that runs the "fitted" or "unfitted" class of `group` on a dataset that is cross-fitted."""
    # Every context has a different length, so that different rows give different fits.
    lines = [f"Who built {index}?,Bo built {index}.{' Yes.' * index**2},Bo" for index in range(ROW_COUNT)]
    files = {"questions.csv": "\n".join(["question,context,answer", *lines])}
    for name in "fitted", "unfitted":
        class_name = name.capitalize() + group.capitalize()
        files[f"configs/{group}/{name}.yaml"] = f"_target_: {__name__}.{class_name}\nstrength: 2\n"
    write_files(tmp_path, files)

    def run_command(name, *arguments):
        for spy in vars(SPIES).values():
            spy.reset_mock()
        settings = "dataset=questions.csv", "dataset.max_new_tokens=1", f"{group}={name}"
        return tiny_cli("--config-dir", "configs", *settings, *arguments)

    return run_command


def list_arguments(spy):
    return [call.args[0] for call in spy.call_args_list]


def find_run(group, name):
    (run,) = [run for run in find_runs(Path("runs")) if getattr(run.record, group) == name]
    return run


def read_fit_passes(dry_run_result):
    """Return the total of the "token passes to fit" column."""
    table = [re.split(r"\s*\|\s*", line) for line in dry_run_result.out.splitlines() if line.startswith("|")]
    return int(table[-1][table[0].index("token passes to fit")].replace(",", ""))


@pytest.mark.slow
def test_fit_rows_exclude_test_rows_of_their_fold(run_component, group):
    run_component("fitted")
    run = find_run(group, "fitted")
    row_ids = {sample["id"] for sample in run.read_samples()}
    folds = run.record.fit.folds
    assert (len(row_ids), len(folds)) == (ROW_COUNT, FOLD_COUNT)
    assert Counter(row_id for fold in folds for row_id in fold.tested) == Counter(row_ids)
    for fold in folds:
        assert set(fold.ids) == row_ids - set(fold.tested)
        assert fold.learned[group]["note"] == "mean length of 8 prompts"
    # `fit` received no rows other than those that the folds record.
    assert set(map(tuple, list_arguments(SPIES.fit))) == {tuple(fold.ids) for fold in folds}
    # Each fold's test rows share one variant, and no other fold uses it. A sample's key is "variant/row".
    variant_keys = {sample["id"]: sample["key"].partition("/")[0] for sample in run.read_samples()}
    assert all(len({variant_keys[row_id] for row_id in fold.tested}) == 1 for fold in folds)
    assert len(set(variant_keys.values())) == FOLD_COUNT


@pytest.mark.slow
def test_each_row_is_measured_once_across_folds_and_runs(run_component, group):
    first_result = run_component("fitted")
    measured_ids = list_arguments(SPIES.measure)
    assert len(measured_ids) == len(set(measured_ids)) == ROW_COUNT

    second_result = run_component("fitted")
    SPIES.measure.assert_not_called()
    assert (second_result.loads, second_result.computed) == (0, 0)
    assert second_result.out == first_result.out

    assert run_component("fitted", f"{group}.strength=tune:1,3").computed > 0
    SPIES.measure.assert_not_called()


@pytest.mark.slow
def test_dry_run_adds_reported_cost_until_fit_is_stored(run_component, group):
    assert read_fit_passes(run_component("fitted", "dry_run=true")) == PASSES_PER_ROW * ROW_COUNT
    SPIES.measure.assert_not_called()
    run_component("fitted")
    assert read_fit_passes(run_component("fitted", "dry_run=true")) == 0
    # A new setting has test rows to compute, but uses the stored measurements.
    assert read_fit_passes(run_component("fitted", f"{group}.strength=3", "dry_run=true")) == 0


@pytest.mark.slow
def test_load_cell_restores_fitted_field(run_component, group):
    run_component("fitted")
    run = find_run(group, "fitted")
    component = getattr(load_cell(run.directory, config_dir="configs"), group)
    assert component.mean_length in [fold.learned[group]["length"] for fold in run.record.fit.folds]


@pytest.mark.slow
def test_hooks_are_not_called_without_fitted_field(run_component, group):
    # With tune:, the cell has a search, so the dry run estimates its fit.
    for arguments in (), (f"{group}.strength=tune:1,3",):
        run_component("unfitted", *arguments, "dry_run=true")
        SPIES.unrelated_hook.assert_not_called()
        assert run_component("unfitted", *arguments).computed > 0
        SPIES.unrelated_hook.assert_not_called()
