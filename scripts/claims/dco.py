"""Tests DCO's claims and builds its tables. The claims use more rows, since they need fewer methods."""

from collections.abc import Iterator

import pandas as pd

from claims.model_study import ModelStudy
from claims.verdicts import (
    EQUIVALENT_WITHIN_2,
    EQUIVALENT_WITHIN_5,
    NON_INFERIOR_WITHIN_2,
    Finding,
    compute_paired_difference,
)

NQ_SWAP = "dataset=nq_swap_4shot limit=200"
OPEN_BOOK = "dataset=nq_open_oracle limit=200"
CLOSED_BOOK = "dataset=nq_open limit=400"
TRIVIAQA = "dataset=triviaqa limit=400"
# A table has ten or eleven methods, so its row counts are small to limit the run time.
XSUM_ROW_COUNT = 8
IFEVAL_ROW_COUNT = 5
TABLE_LIMITS = {
    "dco1": f"limit=40 limit.nq_swap_4shot=25 limit.xsum={XSUM_ROW_COUNT} limit.ifeval={IFEVAL_ROW_COUNT}",
    "dco2": "limit=60 limit.truthfulqa=20",
    "dco3": "limit=5",
}
ITI_VALIDATION_SIZE = "validation=50"
AUTHORS_ARITHMETIC = "model.dtype=bfloat16 method.precision=native method.form=literal against=dco+greedy"


def _measure_mean_gate(study: ModelStudy) -> float:
    """Return DCO's mean gate on NQ-Swap's prompts.

    As `method.constant`, it attenuates about as much as DCO does, but equally for all heads.
    """
    study.build_outputs("figure=dco_heads limit=25")
    points = pd.read_csv(study.results_directory / "figures" / f"dco_heads_{study.model_label}.csv")
    gates = points[points["panel"] == "b"]["value"]
    return round(float(gates.mean()), 2)


def run_gates_step(study: ModelStudy) -> Iterator[Finding]:
    mean_gate = _measure_mean_gate(study)
    study.run_command(f"{NQ_SWAP} method=dco method.constant=null,{mean_gate}")
    for label, overrides in ("NQ-Swap", NQ_SWAP), ("NQ-Open open book", OPEN_BOOK):
        yield Finding(6, f"DCO - unmodified, {label}", study.measure_gain("dco", overrides, "subspan_em"))
    for label, overrides in ("NQ-Open closed book", CLOSED_BOOK), ("TriviaQA", TRIVIAQA):
        gain = study.measure_gain("dco", overrides, "subspan_em")
        yield Finding(6, f"DCO - unmodified, {label}", gain, NON_INFERIOR_WITHIN_2)
    gain = study.measure_gain("dco", "dataset=truthfulqa limit=100", "mc2")
    yield Finding(6, "DCO - unmodified, TruthfulQA MC2", gain, NON_INFERIOR_WITHIN_2)

    dco_run = study.evaluate_cell("dco", NQ_SWAP)
    constant_gate_run = study.evaluate_cell("dco", f"{NQ_SWAP} method.constant={mean_gate}")
    difference = compute_paired_difference(dco_run, constant_gate_run, "subspan_em")
    yield Finding(7, "DCO - a constant gate, NQ-Swap", difference)

    bfloat16_run = study.evaluate_cell("dco", f"{NQ_SWAP} limit=100 {AUTHORS_ARITHMETIC}")
    float32_run = study.evaluate_cell("dco", f"{NQ_SWAP} limit=100")
    difference = compute_paired_difference(bfloat16_run, float32_run, "subspan_em")
    yield Finding(7, "DCO in bfloat16 - in float32, NQ-Swap", difference, EQUIVALENT_WITHIN_5)

    for label, overrides in ("open book", OPEN_BOOK), ("closed book", CLOSED_BOOK):
        unmodified_run = study.evaluate_cell("none", overrides)
        difference = compute_paired_difference(
            unmodified_run, unmodified_run, "subspan_em", "subspan_em_punct"
        )
        yield Finding(8, f"cut at a newline - at punctuation, {label}", difference, EQUIVALENT_WITHIN_2)


def run_tables_step(study: ModelStudy) -> Iterator[Finding]:
    for table, limits in TABLE_LIMITS.items():
        study.build_outputs(f"table={table} {limits} {ITI_VALIDATION_SIZE}")
    study.build_outputs(
        f"figure=tradeoff method=cale_a,dco,iti method.layer=unsupervised limit=100 {ITI_VALIDATION_SIZE}"
    )
    for label, overrides, metric in (
        ("XSum ROUGE-L", f"dataset=xsum limit={XSUM_ROW_COUNT}", "rouge_l"),
        ("IFEval", f"dataset=ifeval limit={IFEVAL_ROW_COUNT}", "prompt_acc"),
    ):
        yield Finding(6, f"DCO - unmodified, {label}", study.measure_gain("dco", overrides, metric))
