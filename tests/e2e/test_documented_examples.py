"""The examples in docs/extending.md and docs/python-api.md, run verbatim."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch

import cale_bench
from cale_bench.config import plugins
from tests.support.builders import load_reference, read_stored_cells
from tests.support.paths import DOCS_DIRECTORY

EXAMPLE_METHOD_SETTINGS = "--config-dir", "mine", "method=louder", "method.layer=1", "limit=5"
EXAMPLE_RUN_SETTINGS = *EXAMPLE_METHOD_SETTINGS, "dataset.length=free"
EOS_TOKEN = 2


def read_code_blocks(page_name, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS_DIRECTORY / page_name).read_text(), re.DOTALL)


@pytest.fixture(autouse=True)
def example_files(tmp_path, monkeypatch):
    """The example method and decoder, each block written to the path that its first line names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for language in "python", "yaml":
        for code in read_code_blocks("extending.md", language)[:2]:
            path = Path(code.partition("\n")[0].removeprefix("# "))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code)
    yield
    plugins.unload_modules()


def replace_in_file(path, old_text, new_text):
    """Edit a file, and unload the user's modules so that the next command behaves as a new process."""
    text = Path(path).read_text()
    assert old_text in text
    Path(path).write_text(text.replace(old_text, new_text))
    plugins.unload_modules()


def read_tokens_by_cell(store_directory):
    cells = read_stored_cells(Path(store_directory))
    return {name: [sample["tokens"] for sample in samples] for name, (_, samples) in cells.items()}


@pytest.mark.slow
def test_documented_command_fits_and_reuses_stored_results(cli, tiny_model_directory):
    (command,) = read_code_blocks("extending.md", "sh")
    arguments = [*shlex.split(command)[1:], f"model={tiny_model_directory}"]
    first_result = cli(*arguments)
    cells = read_stored_cells(Path("results/runs"))
    assert set(cells) == {"none+greedy", "louder+greedy", "louder+unsure"}
    assert cells["louder+unsure"][0]["fit"]["search"]["trials"] == 3 * 2
    second_result = cli(*arguments)
    assert (second_result.out, second_result.loads) == (first_result.out, 0)


@pytest.mark.slow
def test_example_method_and_decoder_match_reference(tiny_cli, tiny_model_directory):
    tiny_cli(
        *EXAMPLE_RUN_SETTINGS,
        "decoder=unsure",
        "decoder.threshold=0.1",
        "dataset.max_new_tokens=1",
        "limit=30",
    )
    reference, tokenizer = load_reference(tiny_model_directory)
    for block in reference.hf_model.model.layers[1:3]:
        block.self_attn.o_proj.weight *= 1.5
    unsure_flags = set()
    for sample in read_stored_cells(Path("runs"))["louder+unsure"][1]:
        log_p, log_q = (
            reference.hf_model(torch.tensor([tokenizer.encode(sample[key])])).logits[0, -1].log_softmax(-1)
            for key in ("prompt", "prompt_no_context")
        )
        is_unsure = bool(log_p.max().exp() < 0.1)
        unsure_flags.add(is_unsure)
        expected_scores = 2 * log_p - log_q if is_unsure else log_p
        assert (sample["tokens"] or [EOS_TOKEN]) == [int(expected_scores.argmax())]
    assert unsure_flags == {True, False}


@pytest.mark.slow
def test_editing_source_file_creates_new_run(tiny_cli, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    assert tiny_cli(*EXAMPLE_RUN_SETTINGS).computed == 10
    # The edit keeps the file's size and falls in the same second, so cached bytecode would look valid.
    replace_in_file("mine/louder.py", "gain * update", "gain - update")
    assert tiny_cli(*EXAMPLE_RUN_SETTINGS).computed == 5
    outputs = [path.read_text() for path in Path("runs").glob("*/*/louder*/samples.jsonl")]
    assert len({str(re.findall(r'"tokens": \[.*?\]', output)) for output in outputs}) == 2


@pytest.mark.slow
def test_evaluate_detects_edits_and_other_config_directories_in_one_process(tiny_model_directory):
    def compute_run_id(config_directory):
        settings = {"method.layer": 1, "model.dtype": "float32"}
        table = cale_bench.evaluate(
            tiny_model_directory, "demo", "louder", settings=settings, config_dir=config_directory, limit=1
        )
        return table.run[1]

    original_run_id = compute_run_id("mine")
    copied_path = shutil.copytree(Path("mine"), Path("other")) / "louder.py"
    assert compute_run_id("other") == original_run_id
    copied_path.write_text(copied_path.read_text().replace("gain * update", "gain - update"))
    assert compute_run_id("other") != original_run_id
    assert compute_run_id("mine") == original_run_id


@pytest.mark.slow
def test_examples_work_in_tables_and_with_built_in_components(chat_cli):
    Path("table.yaml").write_text(
        "rows:\n"
        "- {label: Louder with DoLa, method: louder, decoder: dola_high}\n"
        "- {label: DCO when unsure, method: dco, decoder: unsure}\n"
        "columns:\n"
        "- {label: SQuAD, dataset: squad, metric: f1}\n"
    )
    output = chat_cli("--config-dir", "mine", "table=table.yaml", "limit=3").out
    assert re.search(r"Louder with DoLa +\| +\d", output)
    assert re.search(r"DCO when unsure +\| +\d", output)
    chat_cli(*EXAMPLE_METHOD_SETTINGS, "dataset=truthfulqa")
    assert read_stored_cells(next(Path("runs").glob("*/truthfulqa")))["louder+greedy"][0]["complete"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "old_text", "new_text", "message"),
    [
        ("method/louder.yaml", "louder.Louder", "louder.Lauder", "importable _target_"),
        ("method/louder.yaml", "louder.Louder", "unsure.WhenUnsure", "not a subclass of Method"),
        ("louder.py", "(self, model):", "(self, model)", "louder.py, line"),
        ("louder.py", "@dataclass(frozen=True, kw_only=True)", "", "needs @dataclass"),
        ("louder.py", "def edit(", "def edits(", "has no edit"),
        ("louder.py", "(Site.ATTENTION_UPDATE,", "('ATTENTION_UPDATE',", "(Site.NAME, block)"),
        ("louder.py", "return Edit(", "return dict(", "must return an Edit"),
        ("louder.py", "return self.gain", "self.gain", "scale must return a tensor"),
        ("louder.py", "min(self.block + self.span, model.depth)", "9", "outside this model's 0-3"),
        ("unsure.py", "reads_no_context = True", "", "reads_no_context = True"),
    ],
)
def test_mistake_in_example_gives_specific_error(tiny_cli, path, old_text, new_text, message):
    replace_in_file(f"mine/{path}", old_text, new_text)
    assert message in tiny_cli(*EXAMPLE_RUN_SETTINGS, "decoder=unsure", status=2).err


@pytest.mark.slow
def test_hook_may_modify_its_input_in_place(tiny_cli):
    tiny_cli(*EXAMPLE_RUN_SETTINGS, "decoder=unsure", "out=original")
    replace_in_file("mine/louder.py", "return self.gain * update", "return update.mul_(self.gain)")
    tiny_cli(*EXAMPLE_RUN_SETTINGS, "decoder=unsure", "out=in_place")
    assert read_tokens_by_cell("in_place") == read_tokens_by_cell("original")


@pytest.mark.slow
def test_python_api_examples_run(capsys):
    namespace = {}
    exec("\n".join(read_code_blocks("python-api.md", "python")), namespace)
    assert list(namespace["table"].decoder.unique()) == ["greedy", "cad"]
    assert "The Louvre is in Oslo. The Louvre is in Oslo" in capsys.readouterr().out
