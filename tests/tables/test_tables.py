"""The `table=` command: layout, significance marks, published values, output formats and dry runs."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cale_bench.config.composer import Composer
from cale_bench.engine.model import Model
from cale_bench.report.formats.render import render_report
from cale_bench.report.published import get_published_value
from cale_bench.tables.build import build_tables
from cale_bench.tables.expansion import build_table_grids
from cale_bench.utils.errors import BenchError
from tests.support.builders import DEPTH, read_stored_cells
from tests.support.paths import DOCS_DIRECTORY, REPOSITORY_ROOT

TABLE_YAML = """\
title: My table
dataset: demo
limit: 40
method.layer: 1
rows:
  - {label: Baseline}
  - {label: Amplify, method: cale_a}
  - {label: Early exit, method: early_exit}
  - {label: Contrast, decoder: cad}
columns:
  - {label: EM, metric: em}
"""
SPECIAL_CHARACTERS = r"[<script>=1+1|50%_a&b#{c}$^~\d*`--]"
PUBLISHED_SELECTION_NAMES = {"supervised": "sup", "unsupervised": "unsup"}


@pytest.fixture
def table_cli(cli, tiny_model_directory, tmp_path):
    """Writes `text` to custom.yaml, and builds that table with the tiny model."""
    defaults = "table=custom.yaml", f"model={tiny_model_directory}", "model.dtype=float32", "out=runs"

    def run_table_command(*arguments, text=TABLE_YAML, **options):
        (tmp_path / "custom.yaml").write_text(text)
        return cli(*defaults, *arguments, **options)

    return run_table_command


def parse_markdown_rows(text):
    """Return the entries of each row of the first Markdown table in `text`, by the row's label."""
    entries_by_label = {}
    for line in text.split("\n\n")[1].splitlines()[2:]:
        label, *entries = (entry.strip() for entry in line.split("|")[1:-1])
        entries_by_label[label] = entries
    return entries_by_label


def parse_csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def read_run_records(directory, pattern="run.json"):
    return [json.loads(path.read_text()) for path in directory.rglob(pattern)]


def overwrite_scores(store_directory, correct_counts, metric="em"):
    """Score the first `correct_counts[cell]` samples of each stored cell as 1, and the others as 0."""
    for cell_name, correct_count in correct_counts.items():
        (path,) = store_directory.rglob(f"{cell_name}-*/samples.jsonl")
        samples = [
            json.loads(line) | {"scores": {metric: float(index < correct_count)}, "group": str(index)}
            for index, line in enumerate(path.read_text().splitlines())
        ]
        path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))


def list_published_keys(table_name):
    """Return the keys in published.csv that belong to a built-in table."""
    papers = ["cale"] if table_name.startswith("cale") else ["dco", "decore"]
    keys = set()
    for record in parse_csv_rows((REPOSITORY_ROOT / "cale_bench/report/published.csv").read_text()):
        key = tuple(record.values())[2:9]
        # These are not in DCO's tables, or belong to a variant that the source does not name.
        is_excluded = not {"memotrap", "generation", "decore"}.isdisjoint(key)
        if record["paper"] in papers and record["table"] == table_name[-1] and not is_excluded:
            keys.add(key)
    return keys


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cale1", "cale2", "cale3", "dco1", "dco2", "dco3"])
def test_built_in_table_has_position_for_each_published_value(name):
    (table,) = build_table_grids(Composer({"table": name}))
    matched_keys = set()
    for positioned_cell in table.positioned_cells:
        grid = table.grids[positioned_cell.grid_index]
        cell = positioned_cell.cell
        setting = getattr(grid.dataset.value, "setting", grid.dataset.value.subset)
        selection = PUBLISHED_SELECTION_NAMES.get(getattr(cell.method.value, "layer", ""), "")
        key_prefix = (
            grid.model.name,
            grid.dataset.name,
            setting,
            cell.method.name,
            cell.decoder.name,
            selection,
        )
        for metric in positioned_cell.position.metric, f"{positioned_cell.position.metric}_punct":
            if get_published_value(*key_prefix, metric):
                matched_keys.add((*key_prefix, metric))
    assert len(matched_keys) == len(list_published_keys(name)) > 30


@pytest.mark.slow
def test_build_tables_returns_results_without_printing_or_importing_cli(
    tiny_model_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("custom.yaml").write_text(TABLE_YAML)
    overrides = {
        "table": "custom.yaml",
        "model": str(tiny_model_directory),
        "model.dtype": "float32",
        "limit": "2",
    }
    (result,) = build_tables(Composer(overrides))
    assert capsys.readouterr().out == ""
    row_labels = [position.row for position in result.table.manifest.places]
    assert row_labels == ["Baseline", "Amplify", "Early exit", "Contrast"]
    assert sorted(result.paths) == sorted(Path("results/tables").iterdir())
    assert result.paths[0].with_suffix(".md").read_text() == render_report("md", [result.table])
    with pytest.raises(BenchError, match="dry_run is a setting of the cale-bench command"):
        build_tables(Composer(overrides | {"dry_run": "true"}))

    # conftest.py imports the command, so the imports are checked in a new process, on the stored results.
    script = (
        "import sys\n"
        "from cale_bench.config.composer import Composer\n"
        "from cale_bench.tables.build import build_tables\n"
        f"assert build_tables(Composer({overrides!r}))\n"
        "assert 'cale_bench.cli' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_best_and_significance_marks_follow_baseline_cell(table_cli, cli, tmp_path):
    table_cli()
    # Amplify corrects 7 rows: p = 2 / 2**7, and Holm's 3 * p is below 0.05.
    # Early exit corrects 6 rows: p = 2 / 2**6, and Holm's 2 * p is above 0.05.
    overwrite_scores(
        tmp_path / "runs", {"none+greedy": 20, "cale_a+greedy": 27, "early_exit+greedy": 26, "none+cad": 18}
    )
    result = table_cli()
    entries = list(parse_markdown_rows(result.out).values())[1:]
    assert entries == [["50.00"], ["**67.50**†"], ["65.00"], ["45.00"], ["40"]]
    assert "for the 3 comparisons" in result.out
    assert "custom: 4 of 4 cells are stored" in result.err
    (csv_path,) = tmp_path.glob("results/tables/*.csv")
    p_values = [float(row["p_holm"] or 1) for row in parse_csv_rows(csv_path.read_text())]
    assert p_values == pytest.approx([1, 6 / 2**7, 4 / 2**6, 2 / 2**2])
    assert csv_path.with_suffix(".md").read_text() + "\n" == result.out
    assert cli("report", "runs", "table=custom").out + "\n" == result.out

    rows_against_worst = parse_markdown_rows(cli("report", "runs", "table=custom", "against=none+cad").out)
    assert rows_against_worst["Early exit"] == ["65.00†"]
    assert rows_against_worst["Baseline"] == ["50.00"]
    rows_against_best = parse_markdown_rows(
        cli("report", "runs", "table=custom", "against=cale_a+greedy").out
    )
    assert "†" not in str(rows_against_best)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["em", "memorised"])
def test_lower_is_better_note_requires_memorised_column(table_cli, toy_data, metric):
    text = TABLE_YAML.replace("demo", "nq_swap").replace("metric: em", f"metric: {metric}")
    output = table_cli("limit=2", f"data_dir={toy_data}", text=text).out
    assert ("Lower is better" in output) == (metric == "memorised")


@pytest.mark.slow
def test_lower_memorised_score_is_marked_as_gain(table_cli, cli, tmp_path, toy_data):
    text = TABLE_YAML.replace("demo", "nq_swap").replace("metric: em", "metric: memorised")
    table_cli(f"data_dir={toy_data}", "limit=20", text=text)
    memorised_counts = {"none+greedy": 10, "cale_a+greedy": 0, "early_exit+greedy": 20, "none+cad": 10}
    overwrite_scores(tmp_path / "runs", memorised_counts, "memorised")
    rows = parse_markdown_rows(cli("report", "runs", "table=custom").out)
    assert rows["Amplify"] == ["**0.00**†"]
    assert rows["Early exit"] == ["100.00"]


@pytest.mark.slow
def test_stored_table_uses_only_runs_in_its_manifest(table_cli, tiny_cli, cli, tmp_path):
    original_output = table_cli().out
    tiny_cli("limit=40", "method=cale_a", "method.layer=2")
    assert cli("report", "runs", "table=custom").out + "\n" == original_output
    assert table_cli("limit=5").computed == 0
    assert len(list(tmp_path.glob("results/tables/*.tex"))) == 2
    shutil.rmtree(next(tmp_path.glob("runs/*/demo/none+cad-*")))
    assert "Dash: not in these directories" in cli("report", "runs", "table=custom").out


def test_cost_table_and_timings(table_cli, tmp_path):
    costs = parse_markdown_rows(table_cli("limit=6").out.split("## ")[2])
    relative_costs = [
        float(costs[label][0].split("/")[0]) for label in ("Baseline", "Amplify", "Early exit", "Contrast")
    ]
    assert relative_costs == [1, 1, 2 / DEPTH, 2]
    timings = {name: record["timings"] for name, (record, _) in read_stored_cells(tmp_path / "runs").items()}
    seconds = {name: cell_timings["seconds_per_row"] for name, cell_timings in timings.items()}
    assert seconds["early_exit+greedy"] == pytest.approx(seconds["none+greedy"] * 2 / DEPTH, rel=0.01)
    assert 1.1 * seconds["none+greedy"] < seconds["none+cad"] < 2 * seconds["none+greedy"]
    assert 0 < 6 * sum(seconds.values()) < timings["none+cad"]["grid_test_seconds"]


def test_overrides_filter_positions_and_apply_to_remaining_cells(chat_cli, tmp_path):
    filters = "method=dco", "dataset=triviaqa,truthfulqa"
    result = chat_cli("table=dco2", *filters, "limit=2", "dataset.max_new_tokens=2", "method.beta=1")
    rows = parse_markdown_rows(result.out)
    assert list(rows)[1:] == ["Greedy", "DCO", "n"]
    assert len(rows["DCO"]) == 4
    changed_keys = [
        sorted(record["changed"].keys() - {"model.dtype"}) for record in read_run_records(tmp_path)
    ]
    assert sorted(changed_keys) == [
        [],
        ["dataset.max_new_tokens"],
        ["dataset.max_new_tokens", "method.beta"],
        ["method.beta"],
    ]
    assert result.computed == 2 * 2 * (1 + 4)


@pytest.mark.slow
def test_per_dataset_sizes_and_label(chat_cli, tmp_path):
    sizes = "limit=3", "validation=2", "limit.squad=5", "validation.nq=4"
    filters = "dataset=nq,squad", "method=cale_a", "method.layer=supervised"
    chat_cli("table=cale3", *filters, *sizes, "label=custom")
    assert {path.stem for path in (tmp_path / "results/tables").iterdir()} == {"cale3_custom"}
    records = read_run_records(tmp_path / "runs", "cale_a*/run.json")
    sizes_by_dataset = {record["dataset"]: (record["n"], len(record["fit"]["ids"])) for record in records}
    assert sizes_by_dataset == {"nq": (3, 4), "squad": (5, 2)}
    chat_cli("figure=cale_fig2", "limit=2", "label=custom")
    assert {path.stem for path in (tmp_path / "results/figures").iterdir()} == {"cale_fig2_custom"}


@pytest.mark.parametrize(
    ("overrides", "expected_limit"), [((), 7), (("limit=5",), 5), (("limit=5", "limit../quiz.csv=6"), 6)]
)
def test_command_sizes_override_file_sizes(table_cli, overrides, expected_limit):
    text = TABLE_YAML.replace("dataset: demo", "dataset: ./quiz.csv\nlimit../quiz.csv: 7")
    output = table_cli(*overrides, "--cfg", "job", text=text).out
    assert set(re.findall(r"^limit: (\d+)", output, re.MULTILINE)) == {str(expected_limit)}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("limit.demos=3", "Did you mean demo"),
        ("limit.demo=few", "limit.demo"),
        ("limit.demo=0", "limit.demo=0, but it must be above 0"),
        ("label=../up", "goes into file names"),
    ],
)
def test_invalid_size_or_label_is_rejected_before_any_work(table_cli, tmp_path, setting, message):
    assert message in table_cli(setting, status=2).err
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_override_that_one_row_sets_applies_to_other_rows(table_cli, tmp_path):
    text = TABLE_YAML.replace("method: early_exit", "method: cale_a, method.alpha: 3, method.layer: 2")
    table_cli("limit=1", "method.alpha=3", text=text)
    methods = [
        record["config"]["method"] for record in read_run_records(tmp_path / "runs", "cale_a*/run.json")
    ]
    assert sorted((method["layer"], method["alpha"]) for method in methods) == [(1, 3), (2, 3)]


@pytest.mark.slow
def test_files_with_same_name_have_separate_outputs(table_cli, cli, tmp_path):
    table_cli("limit=1")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/custom.yaml").write_text(TABLE_YAML.replace("layer: 1", "layer: 2"))
    table_cli("limit=1", "table=other/custom.yaml")
    markdown = "".join(path.read_text() for path in tmp_path.glob("results/tables/*.md"))
    assert "method.layer=1" in markdown
    assert "method.layer=2" in markdown
    rows = parse_csv_rows(cli("report", "runs", "table=custom", "format=csv").out)
    assert len({row["table"] for row in rows}) == 2


def test_rows_with_different_prompts_and_fits_share_one_baseline(table_cli, tmp_path):
    text = TABLE_YAML.replace("decoder: cad", "decoder: cad, dataset.prompt: opinion")
    text = text.replace("method: cale_a", "method: cale_a, fit.dataset: demo")
    assert table_cli("limit=9", text=text).computed == 4 * 9
    overwrite_scores(
        tmp_path / "runs", {"none+greedy": 3, "none+cad": 6, "cale_a+greedy": 9, "early_exit+greedy": 0}
    )
    for against, expected_row_deltas in ("none+greedy", [0, 6, -3, 3]), ("cale_a+greedy", [-6, 0, -9, -3]):
        table_cli("limit=9", f"against={against}", f"results={against}", text=text)
        (path,) = tmp_path.glob(f"{against}/tables/*.csv")
        row_deltas = [float(row["delta"] or 0) * 9 / 100 for row in parse_csv_rows(path.read_text())]
        assert row_deltas == pytest.approx(expected_row_deltas, abs=1e-3)


def test_baseline_outside_table_and_fit_without_gain(chat_cli, cli):
    settings = "limit=3", "dataset.subset=total", "against=cale_a+greedy"
    result = chat_cli("table=cale2", "method.layer=supervised", *settings)
    assert "for the 1 comparisons" in result.out
    assert f"cale_r: the best of {DEPTH - 1} trials" in result.out
    assert "cale_r did not beat the unmodified model" in result.out
    assert "unknown stored cell" in cli("report", "runs", "table=cale2", "against=none+cad", status=2).err
    chat_cli("dataset=counterfact", "limit=3", "decoder=cad")
    assert "for the 2 comparisons" in cli("report", "runs", "table=cale2", "against=none+cad").out


@pytest.mark.slow
def test_model_names_with_same_weights_have_separate_published_values(chat_cli, tiny_chat_model_directory):
    models = "model=llama3.1-8b,llama2-7b", f"model.path={tiny_chat_model_directory}"
    filters = "method=none", "decoder=greedy", "dataset.subset=total"
    result = chat_cli("table=cale1", *models, *filters, "limit=1", "published=true")
    llama3_entry, llama2_entry = parse_markdown_rows(result.out)["Original"]
    assert llama3_entry != llama2_entry == "0.00 (54.32)"


@pytest.mark.slow
def test_published_layers_and_scores(chat_cli, cli, tiny_chat_model_directory, tmp_path):
    settings = f"model.path={tiny_chat_model_directory}", "limit=2", "published=true"

    rows = parse_markdown_rows(chat_cli("table=cale4", "dataset=nq_swap", "model=llama3.1-8b", *settings).out)
    fits = {record["selection"]: record["fit"] for record in read_run_records(tmp_path)}
    assert rows["Supervised"] == [f"{fits['supervised']['layer']} (19)"]
    assert rows["Unsupervised"] == [f"{fits['unsupervised']['layer']} (23)"]

    filters = "method=cale_a", "decoder=greedy", "dataset.subset=total"
    rows = parse_markdown_rows(chat_cli("table=cale1", *filters, "model=llama2-7b", *settings).out)
    assert rows["Original"] == ["0.00 (54.32)"]
    assert rows["CaLE-A"] == ["0.00 (74.98)"]
    assert "54.32" not in cli("report", "runs", "table=cale1").out

    result = chat_cli(
        "table=dco1", "dataset=nq_open_oracle", "method=dco", "model=llama3-70b-instruct", *settings
    )
    rows = parse_markdown_rows(result.out)
    assert rows["Greedy"] == ["0.00 (71.07 a)"]
    assert rows["DCO"] == ["0.00 (79.51)"]
    assert "a: output cut at punctuation" in result.out


@pytest.mark.slow
def test_custom_scorer_renames_column_and_unavailable_scorer_shows_dash(chat_cli):
    scorers = "dataset.factkb_model=./absent", "dataset.bertscore_model=null"
    result = chat_cli(
        "table=dco1", "dataset=xsum", "method=dco", "limit=1", "dataset.max_new_tokens=1", *scorers
    )
    assert "FactKB@./absent" in result.out
    assert parse_markdown_rows(result.out)["DCO"][1:] == ["-", "-"]
    assert "Dash: scorer unavailable" in result.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "replacement", "message"),
    [
        ("table=cale9", None, "Did you mean cale"),
        ("method=dco", None, "Choose from: cale_a, early_exit, none"),
        ("method=cale_a decoder=cad", None, "no cell has all of"),
        ("method.span=2", None, "unknown setting of this table"),
        ("method.alpha=2,3", None, "one value for each setting"),
        ("seed=0,1", None, "one value for each setting"),
        (
            "against=cale_a+greedy",
            ("method: early_exit", "method: cale_a, method.alpha: 2"),
            "matches 2 rows",
        ),
        ("", ("metric: em", "metric: f2"), "unknown metric of demo"),
        ("", (", metric: em", ""), "needs a metric"),
        ("", ("Early exit", "Amplify"), "labelled 'Amplify'"),
        ("", ("decoder: cad", "limit: 3"), "cannot set `limit`"),
        ("", ("decoder: cad", "decoder.weight: tune:1,2"), "in quotes if it has commas"),
        ("", ("limit: 40", "limt: 40"), "Did you mean limit"),
        ("", ("rows:", "rows: {"), "not valid YAML"),
        ("", (TABLE_YAML, ""), "needs `rows:`"),
    ],
)
def test_invalid_table_is_rejected_before_any_work(table_cli, tmp_path, arguments, replacement, message):
    text = TABLE_YAML.replace(*replacement) if replacement else TABLE_YAML
    assert message in table_cli(*arguments.split(), text=text, status=2).err
    assert not (tmp_path / "runs").exists()


def test_all_missing_models_are_reported_before_any_work(table_cli, tiny_model_directory):
    result = table_cli(f"model={tiny_model_directory},./first,./second", status=2)
    assert "./first" in result.err
    assert "./second" in result.err
    assert result.loads == 0


def test_download_fetches_table_dependencies(cli, tiny_model_directory, toy_data):
    settings = f"model={tiny_model_directory}", f"data_dir={toy_data}", "model.amateur=gpt2"
    result = cli("download", "table=dco3", *settings)
    assert set(result.out.splitlines()) == {
        *(f"ready: model {name}" for name in (tiny_model_directory, "gpt2")),
        *(f"ready: dataset {name}" for name in ("musique", "nq_swap", "truthfulqa")),
    }


def compile_latex_to_text(body):
    """Compile `body` in the working directory, and return the text of the PDF."""
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{lmodern,booktabs,graphicx}"
    Path("paper.tex").write_text(f"{preamble}\\begin{{document}}\n{body}\\end{{document}}")
    subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True, stdin=subprocess.DEVNULL
    )
    return subprocess.run(["pdftotext", "paper.pdf", "-"], check=True, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_labels_are_escaped_in_every_format(table_cli, cli, tmp_path):
    quoted_label = f"'{SPECIAL_CHARACTERS}'"
    text = (
        TABLE_YAML.replace("My table", quoted_label)
        .replace("Baseline", quoted_label)
        .replace("Amplify", "'=1+1'")
        .replace("label: EM", f"label: {quoted_label}, group: {quoted_label}")
    )
    table_cli("limit=2", text=text)
    contents = {path.suffix: path.read_text() for path in tmp_path.glob("results/tables/*")}
    assert [row["row"] for row in parse_csv_rows(contents[".csv"])][:2] == [SPECIAL_CHARACTERS, "'=1+1"]
    assert r"\[\<script>=1+1\|50%\_a\&b#{c}\$^\~\\d\*\`--\]" in contents[".md"]
    assert "<script>=1" not in contents[".html"]
    assert "&lt;script&gt;=1+1|50%_a&amp;b" in contents[".html"]
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("needs pdflatex and pdftotext")
    pdf_text = compile_latex_to_text(contents[".tex"] + cli("report", "runs", "format=latex").out)
    assert pdf_text.count(SPECIAL_CHARACTERS) == 4 + 3  # the cost table has no column label


@pytest.mark.slow
def test_documented_table_builds(cli, tmp_path):
    page = (DOCS_DIRECTORY / "tables-and-figures.md").read_text(encoding="utf-8")
    (tmp_path / "custom.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    result = cli("table=custom.yaml", "limit=2", "model.dtype=float32", "dataset.max_new_tokens=1")
    rows = parse_markdown_rows(result.out)
    assert list(rows) == ["*gpt2*", "Unmodified", "CaLE-A", "CAD", "Opinion prompt", "n"]
    assert all(len(entries) == 2 and "-" not in entries for entries in rows.values())


@pytest.mark.slow
def test_stored_table_is_rebuilt_without_importing_torch(table_cli, tiny_model_directory):
    table_cli("limit=2")
    script = "import sys; from cale_bench.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    for arguments in (
        ["table=custom.yaml", f"model={tiny_model_directory}", "model.dtype=float32", "out=runs", "limit=2"],
        ["report", "runs", "format=html"],
    ):
        result = subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True)
        assert b"My table" in result.stdout


def parse_dry_run_totals(result):
    """Return the counts of cells, stored cells, token passes to fit and token passes to test."""
    return [int(entry.replace(",", "")) for entry in parse_markdown_rows(result.out)["total"][2:6]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "dataset=demo method=cale_a,early_exit decoder=greedy,cad",
        "dataset=truthfulqa method=dco,iti",
        "dataset=nq_swap_4shot method=dco decoder=dola_low,decore_static decoder.max_length=300 "
        "decoder.depths=1",
        "dataset=squad method=ircan method.steps=1 dataset.subset=unknown",
    ],
)
def test_dry_run_estimates_work_without_running_it(chat_cli, tmp_path, monkeypatch, settings):
    arguments = *settings.split(), "limit=8", "validation=8"
    result = chat_cli(*arguments, "dry_run=true")
    assert result.loads == 0
    assert not (tmp_path / "runs").exists()
    cell_count, stored_count, fit_passes, test_passes = parse_dry_run_totals(result)

    token_counts = []
    original_run_block = Model.run_block

    def run_block_and_count_tokens(model, block, hidden, *args, **kwargs):
        token_counts.append(len(hidden))
        return original_run_block(model, block, hidden, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Model, "run_block", run_block_and_count_tokens)
        chat_cli(*arguments)
    assert cell_count == len(read_stored_cells(tmp_path / "runs"))
    assert stored_count == 0
    assert 0.8 < (fit_passes + test_passes) / (sum(token_counts) / DEPTH) < 3

    assert parse_dry_run_totals(chat_cli(*arguments, "dry_run=true")) == [cell_count, cell_count, 0, 0]
    _, stored_count, _, test_passes = parse_dry_run_totals(chat_cli(*arguments, "limit=9", "dry_run=true"))
    assert stored_count == 0
    assert test_passes > 0
