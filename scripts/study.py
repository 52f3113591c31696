"""`make study`: runs each step that has no summary in results/cells/, and writes its findings to results/."""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from claims import cale, dco
from claims.model_study import ModelStudy
from claims.summary import render_claims_page
from claims.verdicts import Finding

from cale_bench.report.comparison import compare_runs
from cale_bench.report.formats.csv_format import build_result_row, render_csv
from cale_bench.store.run import BASELINE_CELL_NAME, Run
from cale_bench.utils.files import write_atomically

DEFAULT_SETTINGS = {"limit": "400", "validation": "100", "model.dtype": "float32"}
# DCO's paper uses bfloat16, which is also twice as fast on a CPU with bfloat16 instructions.
BFLOAT16_SETTINGS = DEFAULT_SETTINGS | {"model.dtype": "bfloat16"}


class Step(NamedTuple):
    model: str
    compute_findings: Callable[[ModelStudy], Iterator[Finding]]
    settings: dict[str, str] = DEFAULT_SETTINGS


STEPS = {
    "gpt2_greedy": Step("gpt2", cale.run_greedy_step),
    "gpt2_decoders": Step("gpt2", cale.run_decoders_step),
    "gpt2_controls": Step(
        "gpt2", partial(cale.run_controls_step, tune_layer=True, figure_overrides="limit=100")
    ),
    "gpt2_questions": Step("gpt2", partial(cale.run_questions_step, limit=100, validation=20)),
    "gpt2-medium_greedy": Step("gpt2-medium", cale.run_greedy_step),
    "gpt2-large_greedy": Step("gpt2-large", cale.run_greedy_step),
    "pythia-410m_greedy": Step("EleutherAI/pythia-410m", cale.run_greedy_step),
    "smollm2-360m_greedy": Step("smollm2-360m", cale.run_greedy_step),
    "smollm2-360m_decoders": Step("smollm2-360m", cale.run_decoders_step),
    "smollm2-360m_controls": Step(
        "smollm2-360m",
        partial(cale.run_controls_step, tune_layer=False, figure_overrides="split=validation limit=25"),
    ),
    "smollm2-360m_questions": Step("smollm2-360m", partial(cale.run_questions_step, limit=40, validation=10)),
    "smollm2-1.7b_greedy": Step(
        "smollm2-1.7b", cale.run_greedy_step, DEFAULT_SETTINGS | {"validation": "50"}
    ),
    "smollm2-360m-instruct_gates": Step("smollm2-360m-instruct", dco.run_gates_step),
    "smollm2-360m-instruct_tables": Step("smollm2-360m-instruct", dco.run_tables_step, BFLOAT16_SETTINGS),
}


def create_model_study(model: str, settings: dict[str, str], results_directory: Path) -> ModelStudy:
    store_directory = results_directory / "runs" / "study"
    return ModelStudy({"model": model, "out": str(store_directory)} | settings, results_directory)


def build_finding_row(finding: Finding, model: str) -> dict[str, object]:
    return {
        "claim": finding.claim_number,
        "model": model,
        "comparison": finding.comparison,
        **asdict(finding.difference),
        "verdict": finding.criterion.get_verdict(finding.difference),
    }


def run_step(name: str, step: Step, results_directory: Path) -> None:
    """Write the findings of `step`, and then a summary of its cells. Do nothing if that summary exists."""
    summary_path = results_directory / "cells" / f"{name}.csv"
    if summary_path.exists():
        return
    study = create_model_study(step.model, step.settings, results_directory)
    finding_rows = [build_finding_row(finding, step.model) for finding in step.compute_findings(study)]
    claims_directory = results_directory / "claims"
    write_atomically(claims_directory / f"{name}.csv", render_csv(finding_rows))
    write_atomically(results_directory / "claims.md", render_claims_page(claims_directory))

    runs = [Run.from_directory(directory) for directory in sorted(study.run_directories)]
    comparisons = compare_runs(runs, BASELINE_CELL_NAME)
    summary_rows = [build_result_row(result) for comparison in comparisons for result in comparison.results]
    write_atomically(summary_path, render_csv(summary_rows))


def draw_figure_2(results_directory: Path) -> None:
    """Draw CaLE's Figure 2 for the models of all greedy steps, from the curves that those steps stored."""
    if (results_directory / "figures" / "cale_fig2_all.png").exists():
        return
    models = ",".join(step.model for step in STEPS.values() if step.compute_findings is cale.run_greedy_step)
    create_model_study(models, DEFAULT_SETTINGS, results_directory).run_command(
        f"figure=cale_fig2 results={results_directory} label=all figure.series=[gpt2,gpt2-medium,gpt2-large] "
        "figure.similar_size=[gpt2-medium,EleutherAI/pythia-410m,smollm2-360m]"
    )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", choices=STEPS, metavar="STEP", help=", ".join(STEPS))
    selected_steps = parser.parse_args().steps
    results_directory = Path("results")
    for name in selected_steps or STEPS:
        run_step(name, STEPS[name], results_directory)
    if not selected_steps:
        draw_figure_2(results_directory)


if __name__ == "__main__":
    main()
