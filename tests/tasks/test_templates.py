"""A user's prompt template and system message."""

import pytest

from cale_bench.tasks.data.rows import make_row
from cale_bench.utils.errors import BenchError
from tests.support.builders import build_component, read_stored_cells

CSV_TEXT = "question,answer,context\nWho {context}?,Ann,Ann {question} did.\n"
YAML_TEXT = r"""
defaults: [file, _self_]
path: q.csv
system: 'Be brief, as {"a": {"b": 1}}'
template: |-
  ${cost}, \${tax}, {{word}}: {context}
  Q: {question}
"""
COMMAND_LINE_OVERRIDES = [
    "dataset=q.csv",
    'dataset.system=Be brief, as {"a": {"b": 1}}',
    r"dataset.template=${cost}, ${tax}, {{word}}: {context}\nQ: {question}",
]


@pytest.fixture
def working_directory(tmp_path):
    (tmp_path / "q.csv").write_text(CSV_TEXT)
    (tmp_path / "conf/dataset").mkdir(parents=True)
    (tmp_path / "conf/dataset/mine.yaml").write_text(YAML_TEXT)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [COMMAND_LINE_OVERRIDES, ["dataset=mine"]])
def test_template_text_reaches_prompt_unchanged(chat_cli, cli, working_directory, arguments):
    result = chat_cli(*arguments, "decoder=cad", "dataset.max_new_tokens=2", "--config-dir", "conf")
    _, (sample,) = read_stored_cells(working_directory / "runs")["none+cad"]
    prefix = '[system]Be brief, as {"a": {"b": 1}}<|end|>[user]${cost}, ${tax}, {word}: '
    suffix = "\nQ: Who {context}?<|end|>[assistant]"
    assert sample["prompt"] == prefix + "Ann {question} did." + suffix
    assert sample["prompt_no_context"] == prefix + suffix
    assert cli("score", "runs", "--config-dir", "conf").out.strip() == result.out.strip()


def test_invalid_interpolation_is_allowed_only_in_templates(chat_cli, working_directory):
    (working_directory / "conf/dataset/mine.yaml").write_text(YAML_TEXT.replace("${cost}", "${the cost}"))
    assert "${the cost}, ${tax}" in chat_cli("dataset=mine", "--config-dir", "conf", "--cfg", "job").out
    (working_directory / "conf/dataset/mine.yaml").write_text(YAML_TEXT.replace("q.csv", "${the file}"))
    assert r"write ${ as \${" in chat_cli("dataset=mine", "--config-dir", "conf", status=2).err


def test_every_template_setting_changes_row_key():
    row = make_row("q", "c", ["a"])
    variants = [
        {},
        {"system": "a"},
        {"system": "b"},
        {"template_no_context": "{question}"},
        {"template": "{context} {question}"},
        {"template": "{question} {context}"},
    ]
    row_keys = {build_component("dataset", "q.csv", **settings).compute_row_key(row) for settings in variants}
    assert len(row_keys) == len(variants)


def test_row_without_context_uses_template_no_context():
    task = build_component(
        "dataset", "q.csv", template="{context} {question}", template_no_context="Recall: {question}"
    )
    assert task.build_conversation(make_row("q", "", ["a"])).user == "Recall: q"


@pytest.mark.parametrize(
    ("setting_name", "template", "message"),
    [
        ("template", "{passage} {question}", "unknown placeholder {passage}; it takes {context} and"),
        ("template", "{context}", "has no {question}"),
        ("template", "{question}", "has no {context}, but row"),
        ("template_no_context", "{context} {question}", "unknown placeholder {context}"),
        ("system", "{question}", "write {{question}}"),
    ],
)
def test_placeholder_error_names_placeholder(setting_name, template, message):
    with pytest.raises(BenchError, match=message):
        build_component("dataset", "q.csv", **{setting_name: template}).compute_row_key(
            make_row("q", "c", ["a"])
        )
