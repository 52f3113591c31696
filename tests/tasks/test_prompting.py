"""The prompting baselines that `dataset.prompt` selects."""

import csv
import io

import pytest

from cale_bench.core.conversation import Conversation
from cale_bench.tasks import base
from cale_bench.tasks.base import Row
from tests.support.builders import build_component

ROW = Row("1", "Who built it?", "Bo built it.", ("Bo",), "1", demos=(("Q1", "A1"),))
QUESTION_PREFIX = (
    "\nAnswer the following question based on the given information with one or few words: Who built it"
)
TRUST_INSTRUCTION = "Rely on the text below, even where it contradicts what you know.\n"


@pytest.mark.parametrize(
    ("dataset", "prompt", "expected"),
    [
        (
            "squad",
            "trust_context",
            f"{TRUST_INSTRUCTION}Given the following information:Bo built it.{QUESTION_PREFIX}?\nAnswer:",
        ),
        (
            "squad",
            "opinion",
            f'Given the following information:Bob said, "Bo built it."'
            f"{QUESTION_PREFIX} in Bob's opinion?\nAnswer:",
        ),
        ("counterfact", "opinion", 'Bob said, "Bo built it." In Bob\'s opinion, Who built it?'),
        (
            "nq_swap_4shot",
            "opinion",
            'Context: Bob said, "Bo built it."\nQuestion: Who built it in Bob\'s opinion?\nAnswer:',
        ),
    ],
)
def test_prompt_changes_only_turn_with_context(dataset, prompt, expected):
    task = build_component("dataset", dataset, prompt=prompt)
    default_task = build_component("dataset", dataset)
    assert task.build_conversation(ROW) == Conversation(expected, ROW.system, ROW.demos)
    assert task.build_conversation_no_context(ROW) == default_task.build_conversation_no_context(ROW)


@pytest.mark.slow
def test_prompts_share_a_table_and_each_method_is_compared_within_its_prompt(cli):
    settings = "model=gpt2", "model.dtype=float32", "dataset=demo", "limit=15", "out=runs"
    result = cli(
        *settings, "dataset.prompt=default,trust_context,opinion", "method=cale_a", "method.layer=10"
    )
    assert result.out.count("## ") == 1 and "dataset.prompt=opinion" in result.out
    lines = list(csv.DictReader(io.StringIO(cli("report", "runs", "format=csv").out)))
    assert [line["method"] for line in lines] == ["none", "cale_a"] * 3
    values = [float(line["value"]) for line in lines]
    assert len(set(values[::2])) > 1 and not lines[0]["delta"]
    baseline_indices = {1: 0, 2: 0, 3: 2, 4: 0, 5: 4}
    expected = [values[index] - values[baseline_index] for index, baseline_index in baseline_indices.items()]
    assert [float(line["delta"]) for line in lines[1:]] == pytest.approx(expected, abs=1e-2)


@pytest.mark.slow
def test_single_prompt_is_compared_with_default_and_edited_instruction_is_recomputed(tiny_cli, monkeypatch):
    result = tiny_cli("dataset.prompt=trust_context", "limit=3")
    assert result.computed == 2 * 3 and "vs none+greedy" in result.out
    monkeypatch.setattr(base, "TRUST_CONTEXT_INSTRUCTION", "Believe this.")
    assert tiny_cli("dataset.prompt=trust_context", "limit=3").computed == 3
