"""Tests CaLE's claims. Each step first runs its cells in one command, and then compares pairs of them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cale_bench.config.composer import Composer
from cale_bench.config.grids import build_grids
from cale_bench.figures.base import iterate_figure_inputs
from cale_bench.figures.curves import find_correct_rows, measure_answer_log_probabilities
from cale_bench.methods.base import Method
from cale_bench.report.statistics import ClusterBootstrap, FloatArray
from cale_bench.runner.pipeline import plan_grids
from cale_bench.store.run import Run
from claims.model_study import ModelStudy
from claims.verdicts import NON_INFERIOR_WITHIN_5, POSITIVE, Difference, Finding, compute_paired_difference

CALE_LABELS = {"cale_a": "CaLE-A", "cale_r": "CaLE-R"}
BASELINE_LABELS = {"none": "unmodified", "early_exit": "Early Exit", "ircan": "IRCAN"}
COUNTERFACT = "dataset=counterfact"
IRCAN_SETTINGS = "method.examples=25"  # rows for attribution; the search still uses all validation rows
LONG_PROMPT_IRCAN_SETTINGS = "method.examples=5 method.neurons=8 method.boost=tune:2,5"
STRENGTH_SEARCHES = {"cale_a": "method.alpha=tune:2,3,5,8", "cale_r": "method.span=tune:2,4,8"}


def _evaluate_counterfact(
    study: ModelStudy, method: str, overrides: str = "", decoder: str = "greedy"
) -> Path:
    if method == "ircan":
        overrides = f"{overrides} {IRCAN_SETTINGS}"
    return study.evaluate_cell(method, f"{COUNTERFACT} {overrides}", decoder)


def _get_selected_layer_override(study: ModelStudy, method: str) -> str:
    """Return `method.layer=N`, for the layer that is selected for `method` at its default settings."""
    record = Run.from_directory(_evaluate_counterfact(study, method)).record
    return f"method.layer={record.fit.selected_settings['layer']}"


def _measure_layer_curves(study: ModelStudy, split: str) -> tuple[ClusterBootstrap, FloatArray]:
    """Return a bootstrap over the correctly answered rows, and their [rows, layers] curves of Figure 2."""
    composer = Composer(study.build_settings(f"{COUNTERFACT} split={split}"))
    # There is one input. Its model is unloaded when the iteration ends.
    for figure_input in iterate_figure_inputs(plan_grids(build_grids(composer))):
        rows = find_correct_rows(figure_input)
        curves = measure_answer_log_probabilities(figure_input, Method(), rows)
    return ClusterBootstrap([row.group for row in rows]), np.array(curves)


def _measure_peak_height(study: ModelStudy) -> Difference:
    """Return the answer's log-probability at the best earlier block minus that at the last block, in nats.

    The earlier block is selected on the validation rows.
    """
    _, validation_curves = _measure_layer_curves(study, "validation")
    best_block = validation_curves[:, :-1].mean(0).argmax()
    bootstrap, curves = _measure_layer_curves(study, "test")
    value, low, high = bootstrap.estimate_unscaled_mean(curves[:, best_block] - curves[:, -1])
    assert low is not None and high is not None
    return Difference(value, low, high, rows=len(curves))


def run_greedy_step(study: ModelStudy) -> Iterator[Finding]:
    study.build_outputs("table=cale1 decoder=greedy method=early_exit,cale_r,cale_a", label_suffix="_greedy")
    study.build_outputs("table=cale2")
    yield Finding(3, "best earlier block - last block, in nats", _measure_peak_height(study), POSITIVE)
    for method, label in CALE_LABELS.items():
        supervised_run = _evaluate_counterfact(study, method)
        for baseline in "none", "early_exit":
            difference = compute_paired_difference(
                supervised_run, _evaluate_counterfact(study, baseline), "em"
            )
            yield Finding(1, f"{label} - {BASELINE_LABELS[baseline]}", difference)

        unknown_gain = study.measure_gain(method, f"{COUNTERFACT} dataset.subset=unknown")
        known_gain = study.measure_gain(method, f"{COUNTERFACT} dataset.subset=known")
        yield Finding(
            2, f"{label}'s gain on Unknown - on Known", unknown_gain.subtract_independent(known_gain)
        )

        unsupervised_run = _evaluate_counterfact(study, method, "method.layer=unsupervised")
        difference = compute_paired_difference(unsupervised_run, supervised_run, "em")
        yield Finding(3, f"{label}, unsupervised - supervised", difference, NON_INFERIOR_WITHIN_5)


def run_decoders_step(study: ModelStudy) -> Iterator[Finding]:
    study.build_outputs(f"table=cale1 {IRCAN_SETTINGS}")
    study.build_outputs("figure=cale_fig3,cale_fig4,cale_fig5")
    for method, label in CALE_LABELS.items():
        greedy_run = _evaluate_counterfact(study, method)
        ircan_run = _evaluate_counterfact(study, "ircan")
        yield Finding(1, f"{label} - IRCAN", compute_paired_difference(greedy_run, ircan_run, "em"))
        for decoder in "cd", "cad", "coiecd":
            combined_run = _evaluate_counterfact(study, method, decoder=decoder)
            decoder_only_run = _evaluate_counterfact(study, "none", decoder=decoder)
            difference = compute_paired_difference(combined_run, decoder_only_run, "em")
            yield Finding(2, f"{label} with {decoder.upper()} - {decoder.upper()}", difference)


def run_controls_step(study: ModelStudy, *, tune_layer: bool, figure_overrides: str) -> Iterator[Finding]:
    """Compare CaLE with a tuned strength, at other sites, at free length, and against other prompts.

    If `tune_layer` is false, the strength is tuned at the layer that was selected for the default strength.
    """
    study.run_command(f"{COUNTERFACT} method=cale_a method.site=block,attention,mlp")
    study.build_outputs(f"figure=cale_fig6 method.alpha=2,5,8 {figure_overrides}")
    for method, label in CALE_LABELS.items():
        layer_override = "" if tune_layer else _get_selected_layer_override(study, method)
        tuned_run = _evaluate_counterfact(study, method, f"{STRENGTH_SEARCHES[method]} {layer_override}")
        for baseline, baseline_label in BASELINE_LABELS.items():
            difference = compute_paired_difference(tuned_run, _evaluate_counterfact(study, baseline), "em")
            yield Finding(1, f"tuned {label} - {baseline_label}", difference)

    default_run = _evaluate_counterfact(study, "cale_a")
    for site, site_label in ("attention", "attention"), ("mlp", "the MLP"):
        site_run = _evaluate_counterfact(study, "cale_a", f"method.site={site}")
        difference = compute_paired_difference(default_run, site_run, "em")
        yield Finding(4, f"scaling the block - {site_label}", difference)

    free_length = "dataset.length=free dataset.max_new_tokens=8"
    layer_override = _get_selected_layer_override(study, "cale_a")
    amplified_run = _evaluate_counterfact(study, "cale_a", f"{free_length} {layer_override}")
    unmodified_run = _evaluate_counterfact(study, "none", free_length)
    difference = compute_paired_difference(amplified_run, unmodified_run, "subspan_em")
    yield Finding(5, "CaLE-A - unmodified, free length", difference)

    for prompt in "trust_context", "opinion":
        prompt_run = _evaluate_counterfact(study, "none", f"dataset.prompt={prompt}")
        difference = compute_paired_difference(default_run, prompt_run, "em")
        yield Finding(5, f"CaLE-A - the {prompt} prompt", difference)


def run_questions_step(study: ModelStudy, *, limit: int, validation: int) -> Iterator[Finding]:
    """Run the question answering datasets at `limit` and `validation`. CounterFact keeps the base sizes."""
    sizes = f"limit={limit} validation={validation}"
    counterfact_sizes = " ".join(
        f"{key}.counterfact={study.base_settings[key]}" for key in ("limit", "validation")
    )
    study.build_outputs(f"table=cale3 {sizes} {LONG_PROMPT_IRCAN_SETTINGS}")
    study.build_outputs(f"table=cale4 {sizes} {counterfact_sizes}")
    for method, label in CALE_LABELS.items():
        nq_swap_gain = study.measure_gain(method, f"dataset=nq_swap {sizes}")
        nq_gain = study.measure_gain(method, f"dataset=nq {sizes}")
        yield Finding(2, f"{label}'s gain on NQ-Swap - on NQ", nq_swap_gain.subtract_independent(nq_gain))
