"""IFEval's scores match the reference implementation's, and are deterministic."""

import json
import os
import random
import subprocess
import sys

import pytest

from cale_bench.metrics.instructions import InstructionFollowingScorer, evaluate_instructions
from cale_bench.utils.errors import BenchError
from tests.support.builders import build_component, read_stored_cells

REVERSE_EVALUATION_SCRIPT = """
import json, sys
from pathlib import Path
from cale_bench.metrics.instructions import InstructionFollowingScorer, evaluate_instructions
InstructionFollowingScorer().fetch_files(Path(sys.argv[1]))
print(json.dumps([evaluate_instructions(*case) for case in json.load(sys.stdin)[::-1]][::-1]))
"""


def evaluate_in_subprocess(data_dir, cases):
    """Return the result of each case, evaluated in reverse order in a new process.

    NLTK caches the first sentence splitter that it loads, so the real one needs a separate process.
    """
    command = [sys.executable, "-c", REVERSE_EVALUATION_SCRIPT, data_dir]
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    process = subprocess.run(
        command, input=json.dumps(cases), env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.slow
def test_results_match_golden_run_on_gpt4_responses(data_dir):
    lines = (data_dir / "golden/ifeval_gpt4.jsonl").read_bytes().splitlines()
    golden_records = [json.loads(line) for line in lines]
    rows = build_component("dataset", "ifeval").load_splits(data_dir).test
    references = {row.id: row.reference for row in rows}
    cases = [(record["response"], *references[str(record["key"])].values()) for record in golden_records]
    results = evaluate_in_subprocess(data_dir, cases)
    mismatches = {
        record["key"]: result
        for record, result in zip(golden_records, results, strict=True)
        if result != [record["strict"], record["loose"]]
    }
    # The golden run counted a random letter here, so it passed the strict check and failed the loose one.
    # The response has the four `#` that the prompt requires.
    assert mismatches == {1122: [[True, True], [True, True]]}
    totals = [(sum(map(all, column)), sum(map(sum, column))) for column in zip(*results, strict=True)]
    assert totals == [(417, 697), (430 + 1, 712 + 1)]


@pytest.mark.slow
def test_results_are_independent_of_process_and_order(toy_data):
    generator = random.Random(0)
    words = ["la", "de", "ok", "die", "in", "no", "a", "me", "so", "per"]
    instructions = [
        {"id": "change_case:english_lowercase", "kwargs": {}},
        {
            "id": "keywords:letter_frequency",
            "kwargs": {"letter": "!", "let_frequency": 1, "let_relation": "at least"},
        },
    ]
    # The language detector's result for texts this short depends on its seed.
    cases = [(" ".join(generator.sample(words, 3)) + suffix, "", instructions) for suffix in ["", "!"] * 30]
    InstructionFollowingScorer().fetch_files(toy_data)
    random_state = random.getstate()
    results = [list(evaluate_instructions(*case)) for case in cases]
    assert random.getstate() == random_state
    assert results == evaluate_in_subprocess(toy_data, cases)
    assert [strict[1] for strict, _ in results] == [False, True] * 30
    assert {strict[0] for strict, _ in results} == {False, True}


def test_missing_checker_argument_is_rejected(toy_data):
    InstructionFollowingScorer().fetch_files(toy_data)
    with pytest.raises(BenchError, match="Correct the kwargs"):
        evaluate_instructions(
            "Hello", "Use bullets.", [{"id": "detectable_format:number_bullet_lists", "kwargs": {}}]
        )


@pytest.mark.slow
def test_prompt_accuracy_needs_all_instructions_and_instruction_accuracy_is_weighted(chat_cli, cli, tmp_path):
    chat_cli("dataset=ifeval", "dataset.max_new_tokens=1")
    (path,) = tmp_path.rglob("samples.jsonl")
    samples = [json.loads(line) for line in path.read_text().splitlines()]
    # Ten prompts forbid commas. Ten more also need both "river" and "bridge".
    outputs = ["Well, sure:\nA town.", "A river."] * 9 + [" ", "A river and a bridge."]
    for sample, output in zip(samples, outputs, strict=True):
        sample["output"] = output
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    cli("score", "runs")
    assert read_stored_cells(tmp_path / "runs")["none+greedy"][0]["metrics"] == pytest.approx(
        {"prompt_acc": 5, "inst_acc": 100 * 11 / 30, "prompt_acc_loose": 50, "inst_acc_loose": 100 * 20 / 30}
    )
