"""`evaluate`, `answer` and `load_cell`, compared with the command and with stored samples."""

import csv
import io
import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import cale_bench
from cale_bench import BenchError, Edit, Method, Site
from tests.support.builders import build_component

ROWS = [
    {"id": row.id, "question": row.question, "context": row.context, "answer": row.answers[0]}
    for row in build_component("dataset", "demo").load_splits(None).test[:12]
]


@dataclass(frozen=True, kw_only=True)
class Shift(Method):
    offset: float

    def edit(self, model):
        return Edit({(Site.BLOCK_OUTPUT, 1): lambda hidden, state: hidden + self.offset})


class ShiftWithUndeclaredAttribute(Shift):
    def __init__(self):
        object.__setattr__(self, "scale", 2)


@dataclass(frozen=True, kw_only=True)
class ShiftWithComplexFields(Shift):
    offset: float = field(default=0, metadata={"help": "added to the hidden state"})
    tags: tuple[str | int, ...] = ()
    doubled_offset: float = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "doubled_offset", 2 * self.offset)


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hf_model(tiny_model_directory):
    return AutoModelForCausalLM.from_pretrained(tiny_model_directory)


def run_evaluate(model, dataset=ROWS, *components, settings=None, **options):
    """Call `evaluate` with short outputs, and in float32 if `model` is a path."""
    default_settings = {"model.dtype": "float32"} if isinstance(model, Path) else {}
    default_settings["dataset.max_new_tokens"] = 4
    return cale_bench.evaluate(
        model, dataset, *components, settings=default_settings | (settings or {}), **options
    )


def read_samples(run_directory):
    return [json.loads(line) for line in Path(run_directory, "samples.jsonl").read_text().splitlines()]


def read_outputs(results):
    """Return the outputs by row id, for each cell of the DataFrame `results`."""
    return [
        {sample["id"]: sample["output"] for sample in read_samples(run_directory)}
        for run_directory in results.folder.unique()
    ]


@pytest.mark.slow
def test_evaluate_matches_command(tiny_model_directory, tiny_cli, cli):
    settings = {"method.alpha": [2, 3], "method.layer": 1}
    results = run_evaluate(
        tiny_model_directory, "demo", "cale_a", ["greedy", "cad"], settings=settings, limit=6, out="runs"
    )
    arguments = "method=cale_a", "decoder=greedy,cad", "method.alpha=2,3", "method.layer=1", "limit=6"
    assert tiny_cli(*arguments, "dataset.max_new_tokens=4").loads == 0
    report_rows = csv.DictReader(io.StringIO(cli("report", "runs", "format=csv").out))
    expected = {row["run"]: float(row["ci_high"]) for row in report_rows}
    assert len(results) == 5
    assert dict(zip(results.run, results.ci_high, strict=True)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_row_containers_give_same_run_as_file(tiny_model_directory):
    rows = [ROWS[0] | {"answer": "007"}, ROWS[1] | {"answer": "NA", "context": None}, *ROWS[2:4]]
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    containers = "rows.csv", rows, iter(rows), pd.DataFrame(rows), Dataset.from_list(rows)
    frames = [run_evaluate(tiny_model_directory, container) for container in containers]
    assert len({frame.run[0] for frame in frames}) == 1
    assert [sample["answers"] for sample in read_samples(frames[1].folder[0])[:2]] == [["007"], ["NA"]]


@pytest.mark.slow
def test_loaded_model_matches_checkpoint_and_is_unchanged(tiny_model_directory, hf_model):
    tokens = torch.tensor([[1, 5, 9]])
    original_logits = hf_model(tokens).logits
    original_repr = repr(hf_model)
    settings = {"method.neurons": 2, "method.boost": 5, "method.steps": 2}
    loaded_results, checkpoint_results = (
        run_evaluate(model, ROWS, ["dco", "ircan"], "cad", settings=settings)
        for model in (hf_model, tiny_model_directory)
    )
    assert read_outputs(loaded_results) == read_outputs(checkpoint_results)
    assert torch.equal(hf_model(tokens).logits, original_logits)
    assert repr(hf_model) == original_repr
    assert all(parameter.requires_grad and parameter.grad is None for parameter in hf_model.parameters())


@pytest.mark.slow
def test_loaded_model_key_depends_on_weights_tokenizer_and_hooks(tiny_model_directory, hf_model):
    def get_run_id(**options):
        return run_evaluate(hf_model, ROWS[:1], **options).run[0]

    original_id = get_run_id()
    assert get_run_id(tokenizer=AutoTokenizer.from_pretrained(tiny_model_directory)) == original_id
    other_eos_id = get_run_id(
        tokenizer=AutoTokenizer.from_pretrained(tiny_model_directory, eos_token="<|end|>")
    )
    hf_model.lm_head.weight.data[7, 3] += 1
    edited_weights_id = get_run_id()
    with hf_model.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output):
        hooked_ids = [get_run_id(), get_run_id()]
    hf_model(torch.tensor([[1]]), output_hidden_states=True)  # transformers does not remove its hooks
    assert get_run_id() == edited_weights_id
    hf_model.model.layers[0].mlp.forward = lambda hidden: hidden
    patched_ids = [get_run_id(), get_run_id()]
    assert len({original_id, other_eos_id, edited_weights_id, *hooked_ids, *patched_ids}) == 7
    assert run_evaluate(hf_model, ROWS[:1]).model[0].endswith("-altered")


@pytest.mark.slow
def test_each_instance_is_a_separate_cell(tiny_model_directory):
    results = run_evaluate(tiny_model_directory, ROWS, [Shift(offset=0), Shift(offset=3.5)])
    assert list(results.method.unique()) == ["none", "Shift(offset=0)", "Shift(offset=3.5)"]
    baseline_outputs, unshifted_outputs, shifted_outputs = read_outputs(results)
    assert baseline_outputs == unshifted_outputs != shifted_outputs


@pytest.mark.slow
def test_instance_fields_round_trip(tiny_model_directory):
    method = ShiftWithComplexFields(offset=3.5, tags=("a, b", "007", 7, "null", ""))
    results = run_evaluate(tiny_model_directory, ROWS, [method, Shift(offset=3.5)])
    baseline_outputs, method_outputs, shifted_outputs = read_outputs(results)
    assert baseline_outputs != method_outputs == shifted_outputs
    assert cale_bench.load_cell(results.folder.unique()[1], classes=[ShiftWithComplexFields]).method == method


@pytest.mark.slow
def test_local_class_is_never_cached(tiny_model_directory):
    def generate_shifted_outputs(offset):
        class LocalShift(Method):
            def edit(self, model):
                return Shift(offset=offset).edit(model)

        return read_outputs(run_evaluate(tiny_model_directory, ROWS, LocalShift()))[1]

    assert generate_shifted_outputs(0) != generate_shifted_outputs(3.5)


@pytest.mark.slow
def test_class_without_source_file_is_never_cached(tiny_model_directory):
    namespace = {"__name__": "notebook", "offset": 0, "Edit": Edit, "Method": Method, "Site": Site}
    exec(
        "class NotebookShift(Method):\n"
        "    def edit(self, model):\n"
        "        return Edit({(Site.BLOCK_OUTPUT, 1): lambda hidden, state: hidden + offset})",
        namespace,
    )
    method_type = namespace["NotebookShift"]
    baseline_outputs, unshifted_outputs = read_outputs(
        run_evaluate(tiny_model_directory, ROWS, method_type())
    )
    namespace["offset"] = 3.5
    _, shifted_outputs = read_outputs(run_evaluate(tiny_model_directory, ROWS, method_type()))
    assert baseline_outputs == unshifted_outputs != shifted_outputs


@pytest.mark.slow
def test_answer_uses_stored_columns_and_template_in_another_directory(tiny_model_directory, monkeypatch):
    Path("tiny").symlink_to(tiny_model_directory)
    rows = [{"question": "Who?", "passage": "Ann did.", "answer": "Ann", "email": "private"}]
    settings = {"dataset.columns.context": "passage", "dataset.template": "ftp://a@b {context} {question}"}
    run_directory = Path(run_evaluate("./tiny", rows, settings=settings, out=None).folder[0]).resolve()
    assert "private" not in next(Path("results/runs/rows").rglob("*.jsonl")).read_text()
    monkeypatch.chdir("results")
    assert cale_bench.answer(run_directory, rows).prompt[0] == "ftp://a@b Ann did. Who?"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call_api", "message"),
    [
        (lambda model: run_evaluate(model, limt=3), "Did you mean limit"),
        (lambda model: run_evaluate(model, ROWS, Shift), "neither a name nor an instance"),
        (lambda model: run_evaluate(model, ROWS, "none", Shift(offset=1)), "not a subclass of Decoder"),
        (lambda model: run_evaluate(model, {"question": ["a"]}), "a list of dicts"),
        (
            lambda model: run_evaluate(model, [ROWS[0], {"question": "Who?", "id": "b"}]),
            "2: it has no answer",
        ),
        (lambda model: run_evaluate(model, ROWS, []), "no method"),
        (lambda model: run_evaluate(model, ROWS, Shift(offset=np.ones(32))), "Shift.offset must be a number"),
        (
            lambda model: run_evaluate(model, ROWS, ShiftWithUndeclaredAttribute()),
            "keeps scale outside its fields",
        ),
        (lambda model: run_evaluate(model, settings={"dataset.system": ["A", "B"]}), "takes one value"),
        (
            lambda model: run_evaluate(get_peft_model(model, LoraConfig()).base_model.model),
            "merge_and_unload",
        ),
        (lambda model: run_evaluate(model, device="cpu"), "Leave out device"),
        (lambda model: run_evaluate(model.train()), "model.eval"),
        (lambda model: run_evaluate(model.half()), "bfloat16 or float32"),
        (lambda model: run_evaluate(model.model), "not a transformers causal language model"),
        (lambda model: cale_bench.load_cell("nowhere"), "no run.json"),
    ],
)
def test_invalid_input_is_rejected(hf_model, call_api, message):
    with pytest.raises(BenchError, match=message):
        call_api(hf_model)


@pytest.mark.slow
def test_cached_evaluate_does_not_import_torch(tiny_model_directory):
    run_evaluate(tiny_model_directory, "demo", limit=2)
    script = (
        "import sys, cale_bench\n"
        "settings = {'model.dtype': 'float32', 'dataset.max_new_tokens': 4}\n"
        "assert len(cale_bench.evaluate(sys.argv[1], 'demo', limit=2, settings=settings)) == 1\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tiny_model_directory], check=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*cannot be confirmed")
@pytest.mark.parametrize(
    ("dataset", "method", "decoder", "settings"),
    [
        ("demo", "cale_r", "cad", {"decoder.weight": "tune:0.5,2", "dataset.length": "free"}),
        ("squad", "ircan", "greedy", {"method.steps": 1, "dataset.length": "free", "dataset.shots": 2}),
        (
            "triviaqa",
            "iti",
            "decore_static",
            {"decoder.max_length": 300, "decoder.depths": 1, "decoder.lengths": 1},
        ),
        ("nq_swap_4shot", "dco", "cd_amateur", {}),
    ],
)
def test_answer_reproduces_stored_samples(
    tiny_chat_model_directory, toy_data, dataset, method, decoder, settings
):
    if decoder == "cd_amateur":
        settings = settings | {"decoder.amateur": tiny_chat_model_directory}
    results = run_evaluate(
        tiny_chat_model_directory,
        dataset,
        method,
        decoder,
        settings=settings,
        limit=3,
        seed=4,
        data_dir=toy_data,
    )
    baseline_directory, run_directory = results.folder.unique()
    samples = read_samples(run_directory)
    rows_by_id = {row.id: row for row in build_component("dataset", dataset).load_splits(toy_data).test}
    rows = [rows_by_id[sample["id"]] for sample in samples]
    questions = [{"question": row.question, "context": row.context} for row in rows]
    answers = cale_bench.answer(run_directory, questions)
    for column in "prompt", "output", "prediction":
        assert list(answers[column]) == [sample[column] for sample in samples]
    assert list(answers.output) != [sample["output"] for sample in read_samples(baseline_directory)]


@pytest.mark.slow
def test_cross_fitted_cell_uses_most_common_layer_and_needs_no_dataset_file(tiny_model_directory):
    pd.DataFrame(ROWS).to_csv("questions.csv", index=False)
    run_directory = run_evaluate(tiny_model_directory, "questions.csv", "cale_a").folder.iloc[-1]
    Path("questions.csv").unlink()
    cell = cale_bench.load_cell(run_directory)
    folds = json.loads(Path(run_directory, "run.json").read_text())["fit"]["folds"]
    layers = [fold["layer"] for fold in folds]
    assert layers.count(cell.method.layer) == max(map(layers.count, layers))

    row_ids = {row_id for fold in folds if fold["layer"] == cell.method.layer for row_id in fold["tested"]}
    answers = cell.answer(pd.DataFrame(ROWS).set_index("id").rename(columns=str.title))
    expected = {
        sample["id"]: sample["output"] for sample in read_samples(run_directory) if sample["id"] in row_ids
    }
    assert {row_id: answers.output[row_id] for row_id in row_ids} == expected
    with pytest.raises(BenchError, match="row 2: it has no question"):
        cell.answer([ROWS[0], {"context": "Only this."}])


@pytest.mark.slow
def test_cell_of_instances_requires_them_and_warns_about_changed_weights(hf_model):
    run_directory = run_evaluate(hf_model, ROWS[:2], Shift(offset=3.5)).folder.iloc[-1]
    with pytest.raises(BenchError, match="classes="):
        cale_bench.load_cell(run_directory)
    with pytest.raises(BenchError, match="model="):
        cale_bench.answer(run_directory, ROWS[:2], classes=[Shift])
    answers = cale_bench.answer(run_directory, ROWS[:2], classes=[Shift], model=hf_model)
    assert list(answers.output) == [sample["output"] for sample in read_samples(run_directory)]
    hf_model.lm_head.weight.data[7, 3] += 1
    with pytest.warns(UserWarning, match="the model's files"):
        cale_bench.answer(run_directory, ROWS[:1], classes=[Shift], model=hf_model)
