"""Loads the authors' demonstrations and system messages.

data_dir has them as JSON. Upstream has them as literals in Python files, which are parsed and never executed.
"""

import ast
from collections import defaultdict
from pathlib import Path

from cale_bench.tasks.base import Row
from cale_bench.tasks.data.file_formats import parse_json_document, read_text
from cale_bench.tasks.data.rows import make_verbatim_row
from cale_bench.tasks.data.sources import wrap_parse_errors
from cale_bench.tasks.dco.upstream_files import fetch_data_file

# For each key of a JSON file under prompts/, the upstream function that contains the same text.
UPSTREAM_FUNCTION_NAMES = {
    "musique": {"demos": "create_closed_book_demo_text"},
    "nq_open": {
        "demos_closed_book": "create_closed_book_demo_text",
        "demos_open_book": "create_open_book_demo_text",
    },
    "nq_swap": {"demos": "create_demo_text"},
    "triviaqa": {"demos": "create_demo_text"},
    "truthfulqa": {"demos": "create_demo_text", "system": "build_prompt"},
}


def load_demonstrations(
    prompt_name: str, data_dir: Path | None, key: str = "demos", answer_key: str = "answer"
) -> list[Row]:
    """Return the demonstrations under `key` in prompts/`prompt_name`.json, answered by `answer_key`."""
    path = fetch_data_file(f"prompts/{prompt_name}.json", data_dir)
    with wrap_parse_errors(path):
        if data_dir:
            examples = parse_json_document(read_text(path))[key]
        else:
            function = _parse_function(path, UPSTREAM_FUNCTION_NAMES[prompt_name][key])
            examples = _extract_appended_examples(function)
        return [
            make_verbatim_row(example["question"], example.get("context", ""), [example[answer_key]])
            for example in examples
        ]


def load_system_message(prompt_name: str, data_dir: Path | None) -> str:
    path = fetch_data_file(f"prompts/{prompt_name}.json", data_dir)
    with wrap_parse_errors(path):
        if data_dir:
            return str(parse_json_document(read_text(path))["system"])
        return _get_first_literal(_parse_function(path, UPSTREAM_FUNCTION_NAMES[prompt_name]["system"]))


def _parse_function(path: Path, name: str) -> ast.FunctionDef:
    """Return the syntax tree of the function `name` in the Python file `path`."""
    module = ast.parse(path.read_bytes())
    functions = {node.name: node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)}
    return functions[name]


def _get_first_literal(function: ast.FunctionDef) -> str:
    literals = [node for node in ast.walk(function) if isinstance(node, ast.Constant)]
    return str(min(literals, key=_get_line_number).value)


def _extract_appended_examples(function: ast.FunctionDef) -> list[dict[str, str]]:
    """Return the examples that calls such as `questions.append("...")` build, in source order."""
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
    columns = defaultdict(list)
    for call in sorted(calls, key=_get_line_number):
        match call:
            case ast.Call(ast.Attribute(ast.Name(list_name), "append"), [ast.Constant(str(text))]):
                columns[list_name.removesuffix("s")].append(text)
    # MuSiQue has two answers for each question: one with reasoning, then one without.
    if len(columns["answer"]) == 2 * len(columns["question"]):
        answers = columns.pop("answer")
        columns.update(answer_cot=answers[::2], answer_direct=answers[1::2])
    return [dict(zip(columns, texts, strict=True)) for texts in zip(*columns.values(), strict=True)]


def _get_line_number(node: ast.expr) -> int:
    return node.lineno
