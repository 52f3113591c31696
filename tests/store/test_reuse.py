"""What a run stores, and when a later command reuses it."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from cale_bench.core.component import get_code_version
from cale_bench.methods.cale import Amplify
from tests.support.builders import build_component, create_tiny_hf_model, read_stored_cells
from tests.support.reference import ReferenceModel

GRID_ARGUMENTS = "method=cale_a", "decoder=greedy,cad", "limit=12", "validation=6"
FIXED_LAYER_ARGUMENTS = "method=cale_a", "method.layer=1", "limit=10"


def read_run_ids(output_directory):
    return {name: record["id"] for name, (record, _) in read_stored_cells(output_directory).items()}


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture
def fixed_layer_store(tiny_cli, tmp_path, shared_directory):
    """The default output directory after the FIXED_LAYER_ARGUMENTS command, which runs once per module."""
    store_directory = tmp_path / "runs"
    cached_directory = shared_directory / "fixed_layer"
    if cached_directory.exists():
        shutil.copytree(cached_directory, store_directory)
    else:
        tiny_cli(*FIXED_LAYER_ARGUMENTS)
        shutil.copytree(store_directory, cached_directory)
    return store_directory


@pytest.mark.slow
def test_stored_samples_match_reference_model(tiny_cli, tiny_model_directory, tmp_path):
    tiny_cli(*GRID_ARGUMENTS)
    cells = read_stored_cells(tmp_path / "runs")
    assert set(cells) == {"none+greedy", "cale_a+greedy", "cale_a+cad"}
    record, samples = cells["cale_a+cad"]
    assert (record["format"], record["complete"], record["n"], len(samples)) == (1, True, 12, 12)
    assert record["metrics"]["em"] == 100 * sum(sample["scores"]["em"] for sample in samples) / 12
    assert record["config"]["method"] == {
        "layer": record["fit"]["layer"],
        "alpha": 5,
        "site": "block",
        "positions": "all",
    }
    reference = ReferenceModel(
        AutoModelForCausalLM.from_pretrained(tiny_model_directory, attn_implementation="eager")
    )
    tokenizer = AutoTokenizer.from_pretrained(tiny_model_directory)
    method = build_component("method", "cale_a", layer=record["fit"]["layer"])
    decoder = build_component("decoder", "cad")
    for sample in samples:
        prompts = [tuple(tokenizer.encode(sample[key])) for key in ("prompt", "prompt_no_context")]
        token_count = len(tokenizer.encode(f" {sample['answers'][0]}", add_special_tokens=False))
        assert sample["tokens"] == reference.generate_tokens(*prompts, method, decoder, token_count, {2})
        assert sample["output"] == tokenizer.decode(sample["tokens"], skip_special_tokens=True)
    assert "prompt_no_context" not in cells["cale_a+greedy"][1][0]


@pytest.mark.slow
def test_cached_command_prints_the_same_output_without_torch(tiny_cli, tiny_model_directory):
    first_result = tiny_cli(*GRID_ARGUMENTS)
    script = "import sys; from cale_bench.cli.main import main; main(); assert 'torch' not in sys.modules"
    arguments = (
        f"model={tiny_model_directory}",
        "model.dtype=float32",
        "dataset=demo",
        "out=runs",
        *GRID_ARGUMENTS,
    )
    for command in arguments, ("report", "runs"):
        process = subprocess.run(
            [sys.executable, "-c", script, *command], capture_output=True, text=True, check=True
        )
        assert sorted(process.stdout.split()) == sorted(first_result.out.split())


@pytest.mark.slow
def test_grid_can_exceed_the_open_file_limit(tiny_cli, tmp_path):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    alphas = ",".join(map(str, range(2, 62)))
    open_file_count = len(list(Path("/dev/fd").iterdir()))
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_file_count + 30, hard_limit))
    try:
        tiny_cli("method=cale_a", "method.layer=1", f"method.alpha={alphas}", "limit=1")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    assert len(list(tmp_path.glob("runs/*/*/cale_a*/samples.jsonl"))) == 60


@pytest.mark.slow
def test_larger_limit_computes_only_new_rows(tiny_cli, tmp_path):
    assert tiny_cli(*FIXED_LAYER_ARGUMENTS).computed == 2 * 10
    first_samples = read_stored_cells(tmp_path / "runs")["cale_a+greedy"][1]
    assert tiny_cli(*FIXED_LAYER_ARGUMENTS, "limit=15").computed == 2 * 5
    assert tiny_cli(*FIXED_LAYER_ARGUMENTS, "limit=4").loads == 0
    tiny_cli(*FIXED_LAYER_ARGUMENTS, "limit=15", "out=fresh")
    assert read_stored_cells(tmp_path / "fresh")["cale_a+greedy"][1][:10] == first_samples


@pytest.mark.slow
def test_truncated_samples_file_is_completed(tiny_cli, cli, fixed_layer_store):
    expected_cells = read_stored_cells(fixed_layer_store)
    (path,) = fixed_layer_store.glob("*/*/cale_a*/samples.jsonl")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:7]) + lines[7][:30])
    assert "unfinished" in cli("report", "runs").out
    assert tiny_cli(*FIXED_LAYER_ARGUMENTS).computed == 3
    assert read_stored_cells(fixed_layer_store)["cale_a+greedy"][1] == expected_cells["cale_a+greedy"][1]


@pytest.mark.slow
def test_execution_settings_do_not_change_run_ids(tiny_cli, tmp_path, fixed_layer_store):
    tiny_cli(*FIXED_LAYER_ARGUMENTS, "out=other", "batch_tokens=5", "kv_gb=0.0001")
    assert read_run_ids(fixed_layer_store) == read_run_ids(tmp_path / "other")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "expected_count"),
    [
        ("method.layer=2", 10),
        ("method.alpha=3", 10),
        ("model.dtype=bfloat16", 20),
        ("dataset.length=free", 20),
    ],
)
def test_changed_setting_recomputes_affected_cells(tiny_cli, fixed_layer_store, override, expected_count):
    assert tiny_cli(*FIXED_LAYER_ARGUMENTS, override).computed == expected_count


def flip_weight_bit(model_directory):
    """Preserve the file's size and, as `cp -p` does, its modification time."""
    path = model_directory / "model.safetensors"
    original_stat = path.stat()
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


def create_text_edit(relative_path, old_text, new_text):
    """Return a function that edits `relative_path` under the parent of a model directory."""

    def replace_text(model_directory):
        path = model_directory.parent / relative_path
        path.write_text(path.read_text().replace(old_text, new_text))

    return replace_text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit_files", "overrides", "changes_baseline"),
    [
        (flip_weight_bit, (), True),
        (create_text_edit("q.csv", "Ann", "Bo"), (), True),
        (create_text_edit("model/chat_template.jinja", "[assistant]", "[assistant] "), (), True),
        (None, ("model.dtype=bfloat16",), True),
        (None, ("model.chat=false",), True),
        (None, ("method.layer=2",), False),
        (None, ("validation=3",), False),
        (None, ("method.alpha=tune:2,4",), False),
    ],
    ids=["weights", "row", "template", "dtype", "chat", "layer", "validation_rows", "tuned_values"],
)
def test_changed_input_changes_run_id(
    cli, tiny_chat_model_directory, tmp_path, shared_directory, edit_files, overrides, changes_baseline
):
    model_directory = shutil.copytree(tiny_chat_model_directory, tmp_path / "model")
    (tmp_path / "q.csv").write_text("id,question,context,answer\n1,Who?,Ann did.,a\n")
    command = "model=model", "model.dtype=float32", "dataset=q.csv", "dataset.max_new_tokens=1"
    command += "method=cale_a", "method.layer=1", "method.alpha=tune:2,3", "fit.dataset=demo", "validation=2"
    original_store = shared_directory / "original_inputs"  # the same for every case
    if not original_store.exists():
        cli(*command, f"out={original_store}")
    if edit_files:
        edit_files(model_directory)
    cli(*command, *overrides, "out=after")
    old_ids = read_run_ids(original_store)
    new_ids = read_run_ids(tmp_path / "after")
    assert old_ids["cale_a+greedy"] != new_ids["cale_a+greedy"]
    assert (old_ids["none+greedy"] != new_ids["none+greedy"]) == changes_baseline


@pytest.mark.slow
def test_changed_weights_or_code_version_invalidate_the_cache(
    tiny_cli, tiny_model_directory, tmp_path, monkeypatch
):
    model_directory = shutil.copytree(tiny_model_directory, tmp_path / "model")
    tiny_cli(*FIXED_LAYER_ARGUMENTS, f"model={model_directory}")
    hf_model = create_tiny_hf_model("llama3", vocab_size=600)
    hf_model.lm_head.weight[5, 0] += 1
    hf_model.save_pretrained(model_directory)
    assert tiny_cli(*FIXED_LAYER_ARGUMENTS, f"model={model_directory}").computed == 20
    monkeypatch.setattr(Amplify, "version", 2, raising=False)
    get_code_version.cache_clear()
    assert tiny_cli(*FIXED_LAYER_ARGUMENTS, f"model={model_directory}").computed == 10
    get_code_version.cache_clear()


@pytest.mark.slow
def test_only_an_edited_row_is_recomputed(tiny_cli, tmp_path):
    path = tmp_path / "my questions, été.csv"
    for answer, expected_count in ("x", 2), ("y", 1):
        path.write_text(f"id,question,answer\n1,Who?,a\n2,Where?,{answer}\n")
        assert tiny_cli(f"dataset={path}", "dataset.max_new_tokens=2").computed == expected_count


@pytest.mark.slow
def test_reused_run_has_the_notes_of_the_current_command(tiny_cli):
    tiny_cli("limit=300")
    result = tiny_cli("limit=2000")
    assert result.loads == 0
    assert "Only 300 test rows" in result.out
    assert "Only 300 test rows" not in tiny_cli().out


@pytest.mark.slow
def test_row_without_context_is_decoded_greedily(tiny_cli, tmp_path):
    (tmp_path / "q.csv").write_text("question,context,answer\nWho?,,a\nWhere?,In the north.,b\n")
    tiny_cli("dataset=q.csv", "decoder=cd", "dataset.max_new_tokens=6")
    cells = read_stored_cells(tmp_path / "runs")
    _, (greedy_without_context, greedy_with_context) = cells["none+greedy"]
    _, (cd_without_context, cd_with_context) = cells["none+cd"]
    assert cd_without_context["tokens"] == greedy_without_context["tokens"]
    assert cd_with_context["tokens"] != greedy_with_context["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expects_template"),
    [((), False), (("model.chat=true",), True), (("dataset=q.csv", "dataset.max_new_tokens=1"), True)],
)
def test_chat_template_is_off_by_default_for_completion_tasks(
    tiny_cli, tiny_model_directory, tmp_path, settings, expects_template
):
    model_directory = shutil.copytree(tiny_model_directory, tmp_path / "model")
    (model_directory / "chat_template.jinja").write_text(
        "{% for m in messages %}USER {{ m.content }}{% endfor %}"
    )
    (tmp_path / "q.csv").write_text("question,answer\nWho?,a\n")
    tiny_cli("model=model", "limit=1", *settings)
    record, (sample,) = read_stored_cells(tmp_path / "runs")["none+greedy"]
    assert record["config"]["model"]["chat"] == sample["prompt"].startswith("USER") == expects_template
