"""The values in each figure's CSV against the reference implementation, and the `figure=` command."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from matplotlib import rc_context

from cale_bench.config.composer import Composer
from cale_bench.config.registry import SearchPath
from cale_bench.figures.build import build_figures
from cale_bench.figures.plotting.chart import LAYER_AXIS, Axis, Chart, HeadHeatmap, Plot, Point, Series
from cale_bench.figures.plotting.drawing import RC_PARAMS, draw_chart
from cale_bench.figures.sweeps import LayerSelection
from tests.support.builders import DEPTH, SHAPE_BY_DEPTH, build_component, load_reference, read_stored_cells
from tests.support.reference import compute_kl
from tests.support.toy_data import write_records

FIGURE_NAMES = [*(f"cale_fig{number}" for number in range(2, 7)), "dco_heads", "tradeoff"]
LAYERS = range(DEPTH)
ROW_COUNT = 14
HEAD_COUNT = 4


@cache
def get_cale_a(layer, alpha=5, site="block"):
    return build_component("method", "cale_a", layer=layer, alpha=alpha, site=site)


@dataclass(frozen=True)
class TokenizedRow:
    id: str
    answers: list[str]
    tokens: tuple[int, ...]
    no_context_tokens: tuple[int, ...] = ()
    answer_prefix: tuple[int, ...] = ()  # up to and including the answer's first non-whitespace token


class ReferenceDataset:
    """A dataset file, and the values that the reference implementation gives on its rows.

    A random model answers nothing correctly, so the gold answers are words that the model itself predicts.
    """

    def __init__(self, model_directory, path):
        self.model, self.tokenizer = load_reference(model_directory)
        self.path = path
        self.rows = []
        records = []
        task = build_component("dataset", "squad")
        for demo_row in build_component("dataset", "demo").load_splits(None).test:
            row = self._create_row(task, demo_row)
            if row is None:
                continue
            self.rows.append(row)
            records.append(
                {
                    "id": row.id,
                    "question": demo_row.question,
                    "context": demo_row.context,
                    "answers": row.answers,
                }
            )
            if len(self.rows) == ROW_COUNT:
                break
        write_records(path, records)
        self.correct_rows = [row for row in self.rows if self.predict_word(row.tokens) in row.answers]
        assert 2 < len(self.correct_rows) < ROW_COUNT

    def _create_row(self, task, demo_row):
        """Return the next row, or None if answer normalization would change its answers."""
        prompt = task.format_user_turn(demo_row)
        tokens = tuple(self.tokenizer.encode(prompt))
        no_context_tokens = tuple(self.tokenizer.encode(task.format_user_turn_no_context(demo_row)))
        # Rows cycle through the prompts and methods under which they are answered correctly.
        correct_conditions = [
            [(tokens, None)],
            [(tokens, None), (no_context_tokens, None)],
            [(tokens, get_cale_a(1))],
            [(tokens, get_cale_a(0)), (tokens, get_cale_a(2))],
        ][len(self.rows) % 4]
        answers = [self.predict_word(*condition) for condition in correct_conditions]
        if not all(word.isascii() and word.isalpha() and word not in ("a", "an", "the") for word in answers):
            return None
        answer_tokens = self.tokenizer.encode(f"{prompt} {answers[0]}")[len(tokens) :]
        prefix_length = 1 if self.tokenizer.decode(answer_tokens[0]).strip() else 2
        return TokenizedRow(
            demo_row.id, answers, tokens, no_context_tokens, tuple(answer_tokens[:prefix_length])
        )

    def predict_word(self, tokens, method=None):
        token = self.model.compute_log_probs(tokens, method, len(tokens)).argmax()
        return self.tokenizer.decode(token).strip().lower()

    def compute_accuracy(self, rows, method=None):
        return 100 * np.mean([self.predict_word(row.tokens, method) in row.answers for row in rows])

    def compute_lens_log_probs(self, tokens, method=None):
        """Return the logit-lens log-probabilities [vocabulary] at the last token, for each layer."""
        hidden_states = self.model.forward(tokens, method, len(tokens))[1]
        return [
            self.model.unembed_without_norm(self.model.final_norm(hidden_states[layer + 1][-1])).log_softmax(
                -1
            )
            for layer in LAYERS
        ]

    def compute_answer_curves(self, rows, method=None):
        """Return the log-probability of the answer's first token, with shape [rows, layers]."""
        curves = []
        for row in rows:
            layer_log_probs = self.compute_lens_log_probs(row.tokens + row.answer_prefix[:-1], method)
            curves.append([log_probs[row.answer_prefix[-1]] for log_probs in layer_log_probs])
        return np.array(curves)

    def compute_divergences(self, token_pairs):
        """Return the KL divergence between the two prompts of each pair, with shape [pairs, layers]."""
        divergences = []
        for first_tokens, second_tokens in token_pairs:
            log_p = self.compute_lens_log_probs(first_tokens)
            log_q = self.compute_lens_log_probs(second_tokens)
            divergences.append([compute_kl(log_p[layer], log_q[layer]) for layer in LAYERS])
        return np.array(divergences)

    def compute_context_divergences(self, rows):
        return self.compute_divergences((row.tokens, row.no_context_tokens) for row in rows)

    def compute_orthogonality(self, method, layer):
        """Return DCO's rho at the last prompt token, with shape [rows, heads]."""
        block = self.model.blocks[layer]
        projection = block.self_attn.o_proj
        projection_inputs = []
        rho = np.zeros((len(self.rows), HEAD_COUNT))
        for row_index, row in enumerate(self.rows):
            with projection.register_forward_pre_hook(
                lambda _, inputs: projection_inputs.append(inputs[0][0, -1])
            ):
                # `forward` is cached, and would not call the hook.
                hidden_states = self.model._forward(row.tokens, method, len(row.tokens))[1]
            anchor = block.input_layernorm(hidden_states[layer][-1])
            for head in range(HEAD_COUNT):
                head_slice = self.model.get_head_slice(head)
                head_output = projection.weight[:, head_slice] @ projection_inputs[-1][head_slice]
                rho[row_index, head] = (1 - torch.cosine_similarity(head_output, anchor, 0) ** 2).sqrt()
        return rho


@pytest.fixture(scope="module")
def reference(tiny_model_directory, tmp_path_factory):
    return ReferenceDataset(tiny_model_directory, tmp_path_factory.mktemp("figures") / "open_book.jsonl")


@pytest.fixture
def disabled_rendering(monkeypatch):
    """Charts are drawn but not rendered to PNG or PDF, which is slow. For tests that read only the CSV."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **options: None)


@pytest.fixture
def figure_cli(cli, tiny_model_directory, reference, disabled_rendering):
    """Runs the command with the tiny model on the reference dataset."""
    defaults = (
        f"model={tiny_model_directory}",
        "model.dtype=float32",
        "out=runs",
        "dataset.max_new_tokens=1",
        f"dataset={reference.path}",
    )
    return lambda *arguments, **options: cli(*defaults, *arguments, **options)


def read_figure_csv(result, figure_name=""):
    """Read the one CSV file, of `figure_name` if given, whose path the command printed."""
    (path,) = [
        line for line in result.out.splitlines() if line.endswith(".csv") and f"/{figure_name}" in line
    ]
    return pd.read_csv(path)


def group_values_by_series(frame):
    return {name: group.value for name, group in frame.groupby("series")}


def assert_close(actual, expected):
    assert list(actual) == pytest.approx(list(expected), rel=1e-3, abs=1e-4)


@pytest.mark.slow
def test_figure_2_matches_reference_on_correct_rows(figure_cli, reference):
    result = figure_cli("figure=cale_fig2")
    frame = read_figure_csv(result)
    curves = reference.compute_answer_curves(reference.correct_rows)
    assert list(frame.layer) == list(LAYERS)
    assert set(frame.n) == {len(reference.correct_rows)}
    assert_close(frame.value, curves.mean(0))
    assert_close(frame.high - frame.value, curves.std(0, ddof=1))
    assert_close(frame.value - frame.low, curves.std(0, ddof=1))
    assert f"{len(reference.correct_rows)} of {ROW_COUNT} test rows" in result.out


@pytest.mark.slow
def test_correct_rows_are_read_from_stored_baseline(figure_cli, reference):
    figure_cli("method=none")
    result = figure_cli("figure=cale_fig2")
    assert "Finding the rows" not in result.err
    assert_close(
        read_figure_csv(result).value, reference.compute_answer_curves(reference.correct_rows).mean(0)
    )


@pytest.mark.slow
def test_figure_3_divergences_and_correlations_match_reference(figure_cli, reference):
    result = figure_cli("figure=cale_fig3")
    negative_entropy = reference.compute_answer_curves(reference.correct_rows).mean(0)
    empty_prompt = (reference.tokenizer.bos_token_id,)
    divergences_by_name = {
        "KL_c": reference.compute_context_divergences(reference.rows),
        "KL_q": reference.compute_divergences(
            (row.no_context_tokens, empty_prompt) for row in reference.rows
        ),
    }
    for name, divergences in divergences_by_name.items():
        frame = read_figure_csv(result).query(f"quantity == '{name.lower()}'")
        pearson_r = np.corrcoef(divergences.mean(0), negative_entropy)[0, 1]
        assert_close(frame.value, divergences.mean(0))
        assert_close(frame.correlation, [pearson_r] * DEPTH)
        assert f"{pearson_r:.2f} for {name}" in result.out
        standard_errors = divergences.std(0, ddof=1) / np.sqrt(ROW_COUNT)
        assert list((frame.high - frame.low) / standard_errors) == pytest.approx([2 * 1.96] * DEPTH, rel=0.2)


@pytest.mark.slow
def test_figure_4_reuses_stored_layer_sweep(figure_cli, reference, tmp_path):
    figure_cli("method=cale_a", "method.layer=supervised,unsupervised")
    result = figure_cli("figure=cale_fig4", "figure.sizes=[2,500]")
    assert result.loads == 0
    fit = json.loads(next(tmp_path.glob("runs/*/*/cale_a*/run.json")).read_text())["fit"]
    rows = [row for row in reference.rows if row.id in fit["folds"][0]["ids"]]
    frame = read_figure_csv(result).set_index(["panel", "series"]).sort_index(kind="stable")
    expected = [reference.compute_accuracy(rows, get_cale_a(layer)) for layer in LAYERS[:-1]]
    assert len(set(expected)) > 1
    assert_close(frame.value["b", "cale_a"], expected)
    assert_close(frame.value["b", "unmodified"], [reference.compute_accuracy(rows)] * len(expected))
    kl_layer = reference.compute_context_divergences(rows).mean(0)[:-1].argmax()
    assert_close([frame.value["b", f"chosen by KL: layer {kl_layer}"]], [expected[kl_layer]])
    assert list(frame["size"]["a"]) == [2, len(rows)]


def test_agreement_samples_with_replacement_and_breaks_ties_by_depth():
    # At size 2, layer 0 wins only if both draws are row 0, in a quarter of the trials. Layer 1 wins a tie.
    scores = np.array([[1, 0], [0, 1], [0, 0]])
    one_row, two_rows = LayerSelection(trials=4000, sizes=(1,)).compute_agreement(scores, seed=0)
    assert (one_row.x, two_rows.x) == (1, 2)
    assert two_rows.extra_columns == {"layer": 1}
    assert (one_row.y, two_rows.y) == pytest.approx((50, 75), abs=3)


@pytest.mark.slow
def test_figure_5_matches_reference_on_correct_known_and_unknown_rows(figure_cli, reference):
    values = group_values_by_series(read_figure_csv(figure_cli("figure=cale_fig5", "method.layer=1")))
    for name, method in ("unmodified", None), ("cale_a layer=1", get_cale_a(1)):
        assert_close(values[name], reference.compute_answer_curves(reference.correct_rows, method).mean(0))
    known_rows = [
        row for row in reference.rows if reference.predict_word(row.no_context_tokens) in row.answers
    ]
    unknown_rows = [row for row in reference.rows if row not in known_rows]
    assert_close(values["Known"], reference.compute_context_divergences(known_rows).mean(0))
    assert_close(values["Unknown"], reference.compute_context_divergences(unknown_rows).mean(0))


@pytest.mark.slow
def test_figure_5_uses_layer_of_each_rows_fold(figure_cli, reference, tmp_path):
    figure_cli("method=cale_a", "validation=3")
    record, _ = read_stored_cells(tmp_path / "runs")["cale_a+greedy"]
    layer_by_id = {row_id: fold["layer"] for fold in record["fit"]["folds"] for row_id in fold["tested"]}
    assert len({layer_by_id[row.id] for row in reference.correct_rows}) > 1
    curves = [
        reference.compute_answer_curves([row], get_cale_a(layer_by_id[row.id]))[0]
        for row in reference.correct_rows
    ]
    frame = read_figure_csv(figure_cli("figure=cale_fig5", "validation=3"))
    assert_close(frame[frame.series == "cale_a cross-fitted"].value, np.mean(curves, 0))


@pytest.mark.slow
def test_figure_6_matches_reference_for_each_site_and_alpha(figure_cli, reference):
    frame = read_figure_csv(figure_cli("figure=cale_fig6", "method.alpha=2,5"))
    for panel, site in zip("abc", ["block", "attention", "mlp"], strict=True):
        values = group_values_by_series(frame[frame.panel == panel])
        assert_close(values["unmodified"], [100 * len(reference.correct_rows) / ROW_COUNT] * DEPTH)
        for alpha in 2, 5:
            expected = [
                reference.compute_accuracy(reference.rows, get_cale_a(layer, alpha, site)) for layer in LAYERS
            ]
            assert_close(values[f"alpha={alpha}"], expected)


@pytest.mark.slow
def test_dco_heads_matches_paper_equations_at_last_token(figure_cli, reference):
    # A small batch_tokens splits each prompt into chunks, and puts chunks of different rows in one batch.
    frame = read_figure_csv(
        figure_cli("figure=dco_heads", "method.start=1", "method.end=3", "batch_tokens=50")
    )
    method = build_component("method", "dco", start=1, end=3).resolve_defaults(SHAPE_BY_DEPTH[DEPTH], "")
    layers = 1, 2
    rho = np.stack([reference.compute_orthogonality(method, layer) for layer in layers], axis=1)
    z_scores = (rho - rho.mean(-1, keepdims=True)) / (rho.std(-1, ddof=1, keepdims=True) + 1e-6)
    expected_gates = 1 / (1 + np.exp(method.beta * (z_scores - method.tau)))  # [rows, layers, heads]

    gates = frame[frame.quantity == "gate"]
    expected_heads = [(layer, head) for layer in layers for head in range(HEAD_COUNT)]
    assert list(zip(gates.layer, gates["head"], strict=True)) == expected_heads
    assert_close(gates.value, expected_gates.mean(0).flatten())
    bins = frame[frame.quantity == "share"]
    assert bins.rho_low.min() == pytest.approx(rho.min(), abs=1e-4)
    assert_close(bins.value, 100 * np.histogram(rho, len(bins), (rho.min(), 1))[0] / rho.size)


@pytest.mark.slow
def test_tradeoff_reuses_stored_cells_and_matches_reference(figure_cli, reference, tmp_path):
    closed_book_path = tmp_path / "closed_book.jsonl"
    questions = [json.loads(line)["question"] for line in reference.path.read_text().splitlines()]
    answers = [reference.predict_word(row.no_context_tokens) for row in reference.rows]
    write_records(
        closed_book_path,
        [
            {"question": question, "answer": answer}
            for question, answer in zip(questions, answers, strict=True)
            if answer.isalpha()
        ],
    )
    settings = "method=cale_a", "method.layer=0", "decoder=greedy,cad"
    figure_cli(f"dataset={reference.path},{closed_book_path}", *settings)
    result = figure_cli("figure=tradeoff", f"figure.closed_book={closed_book_path}", *settings)
    assert result.loads == 0

    task = build_component("dataset", "file", path=closed_book_path)
    closed_book_rows = [
        TokenizedRow(row.id, row.answers, tuple(reference.tokenizer.encode(task.format_user_turn(row))))
        for row in task.load_splits(None).test
    ]
    method = get_cale_a(0)
    gain = reference.compute_accuracy(reference.rows, method) - reference.compute_accuracy(reference.rows)
    loss = reference.compute_accuracy(closed_book_rows) - reference.compute_accuracy(closed_book_rows, method)
    assert gain and loss and gain != loss
    greedy, cad = read_figure_csv(result).itertuples()
    assert_close([greedy.value, greedy.loss], [gain, loss])
    assert greedy.low < gain < greedy.high
    assert greedy.loss_low < loss < greedy.loss_high
    assert "method.layer=0 method.alpha=5 " in greedy.closed_book_settings
    assert np.isnan(cad.loss)
    assert "needs contexts" in cad.note


@pytest.mark.slow
def test_one_command_builds_all_figures_and_caches_measurements(chat_cli, tmp_path, request):
    settings = "dataset=nq_swap_4shot", "limit=4", "validation=5", "dataset.max_new_tokens=2"
    method_settings = "method.alpha=3", "method.steps=2", "method.neurons=2", "method.boost=2"
    decoder_settings = "decoder.needles=1", "decoder.lengths=1", "decoder.depths=1", "decoder.max_length=40"
    result = chat_cli(
        f"figure={','.join(FIGURE_NAMES)}", "results=output", *settings, *method_settings, *decoder_settings
    )
    assert sorted(SearchPath().list_config_files("figure")) == FIGURE_NAMES
    paths = list((tmp_path / "output/figures").iterdir())
    assert len(paths) == 3 * len(FIGURE_NAMES)
    for path in paths:
        content = path.read_bytes()
        assert content.startswith({".png": b"\x89PNG", ".pdf": b"%PDF", ".csv": b"panel,"}[path.suffix])
        assert f"output/figures/{path.name}\n" in result.out
        if path.suffix == ".png":
            stored_path = tmp_path / "runs/figures" / path.name
            assert stored_path.read_bytes() == content
            caption = stored_path.with_suffix(".txt").read_text()
            assert caption in result.out
            assert caption.count("\n") == 1
    assert len(read_figure_csv(result, "tradeoff")) == 9

    # This model answers no row correctly, so some panels contain only a note.
    for name, notes in [
        ("cale_fig2", ["no row is answered right"]),
        ("cale_fig4", ["all layers score the same on every row"]),
        ("cale_fig5", ["no row is answered right", "no Known rows"]),
    ]:
        frame = read_figure_csv(result, name)
        assert [note.rpartition(": ")[2] for note in frame.note.dropna()] == [f"{note}." for note in notes]
        assert frame[frame.panel == "a"].value.isna().all()
    assert "r is undefined for KL_c" in result.out

    request.getfixturevalue("disabled_rendering")
    assert chat_cli("figure=cale_fig3,dco_heads", *settings).loads == 0


@pytest.mark.slow
@pytest.mark.usefixtures("disabled_rendering")
def test_build_figures_returns_charts_without_printing_or_importing_cli(
    tiny_model_directory, reference, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    overrides = {
        "figure": "cale_fig2",
        "model": str(tiny_model_directory),
        "model.dtype": "float32",
        "dataset": str(reference.path),
        "dataset.max_new_tokens": "1",
    }
    (result,) = build_figures(Composer(overrides))
    assert capsys.readouterr().out == ""
    ((plot,),) = result.chart.panel_rows
    expected = reference.compute_answer_curves(reference.correct_rows).mean(0)
    assert_close([point.y for point in plot.series[0].points], expected)
    assert sorted(result.paths) == sorted(Path("results/figures").iterdir())

    # conftest.py imports the command, so the imports are checked in a new process, on the stored results.
    script = (
        "import sys\n"
        "from cale_bench.config.composer import Composer\n"
        "from cale_bench.figures.build import build_figures\n"
        f"assert build_figures(Composer({overrides!r}))\n"
        "assert 'cale_bench.cli' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.usefixtures("disabled_rendering")
def test_empty_subset_gives_panels_with_a_note(chat_cli):
    names = ["cale_fig3", "cale_fig6", "dco_heads"]
    result = chat_cli(
        f"figure={','.join(names)}", "dataset=nq_swap", "dataset.subset=known", "method.alpha=2", "limit=40"
    )
    for name in names:
        frame = read_figure_csv(result, name)
        assert frame.value.isna().all()
        assert frame.note.str.contains("row is in this subset").all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("figure=cale_fig7", "unknown figure 'cale_fig7'"),
        ("figure=cale_fig2,dco_heads method.alpha=2", "has no setting method.alpha"),
        ("figure=cale_fig4 method.layer=2", "has no setting method.layer"),
        ("figure=cale_fig2 decoder=cad", "has no setting decoder. Leave it out."),
        ("figure=cale_fig2 limt=2", "Did you mean limit?"),
        ("figure=cale_fig4 figure.trials=0", "figure.trials=0, but"),
        ("figure=cale_fig4 figure.trials=2,3", "several values"),
        ("figure=cale_fig4 method=dco", "figure=cale_fig4 cannot show method=dco"),
        ("figure=dco_heads method.beta=tune:1,2", "Leave out tune:"),
        ("figure=cale_fig2,dco_heads method.end=9", "0 <= start < end <= 4"),
        ("figure=cale_fig2,cale_fig3 dataset=triviaqa", "figure=cale_fig3 compares prompts"),
        ("figure=cale_fig2 dataset=truthfulqa", "needs a generation task with an answer in every row"),
        ("figure=tradeoff method=dco figure.closed_book=nq_open_oracle", "nq_open_oracle has them"),
        ("figure=tradeoff method=dco against=none+cad", "defined on both datasets"),
    ],
)
def test_invalid_setting_is_rejected_before_any_work(chat_cli, tmp_path, arguments, message):
    result = chat_cli("dataset=nq_swap", *arguments.split(), status=2)
    assert message in result.err
    assert len(result.err.splitlines()) == 1
    assert result.loads == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_command_overrides_defaults_of_user_figure(cli, tmp_path):
    path = tmp_path / "configs/figure/sweep.yaml"
    path.parent.mkdir(parents=True)
    built_in_text = SearchPath().list_config_files("figure")["cale_fig6"].read_text()
    text = built_in_text.replace("llama2-7b", "gpt2") + "limit: 7\nseed: 3\n"
    path.write_text(text)
    arguments = (
        "figure=sweep,tradeoff",
        "--config-dir",
        "configs",
        "limit=5",
        "method.steps=2",
        "method.alpha=9",
    )
    cells = list(yaml.safe_load_all(cli(*arguments, "--cfg", "job").out))
    sweep_cells = [cell for cell in cells if cell["dataset"]["name"] == "counterfact"]
    tradeoff_cells = cells[len(sweep_cells) :]
    assert {(cell["model"]["name"], cell["limit"], cell["seed"]) for cell in sweep_cells} == {("gpt2", 5, 3)}
    assert {cell["method"].get("alpha") for cell in sweep_cells} == {None, 9}
    assert {(cell["dataset"]["name"], cell["seed"]) for cell in tradeoff_cells} == {
        ("nq_swap_4shot", 0),
        ("triviaqa", 0),
    }
    assert {cell["method"].get("steps") for cell in tradeoff_cells} == {None, 2}

    for invalid_line, message in [
        ("method.alhpa: 2", "sweep.yaml has no setting"),
        ("decoder: {a: 1}", "flat"),
        ("method: dco", "duplicate key method, on line 10"),
        ("a: [", "not valid YAML"),
    ]:
        path.write_text(text + invalid_line)
        assert message in cli(*arguments, status=2).err


@pytest.mark.slow
def test_model_name_is_not_parsed_as_formula_or_mathtext(tiny_cli, tiny_model_directory, tmp_path):
    model_name = "@a$\\bad{$"
    shutil.copytree(tiny_model_directory, tmp_path / model_name)
    result = tiny_cli("figure=cale_fig3", f"model={model_name}", "limit=2")
    assert set(read_figure_csv(result).model) == {f"'{model_name}"}


def test_drawn_axes_match_chart_data():
    line = Series("_name $x$", "", [Point(0, 1, low=0, high=2), Point(1, 3, low=2, high=5)], row_count=2)
    cross = Series(
        "m", "cell", [Point(4, 7, low=6, high=9, x_low=1, x_high=5)], row_count=2, line_style="cross"
    )
    value_axis = Axis("value", "Value")
    heatmap = HeadHeatmap(
        "Heads", value_axis, "m", first_layer=5, values=[[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]], row_count=2
    )
    panels = [
        Plot("Lines", LAYER_AXIS, value_axis, [line], notes=["nothing for b"]),
        Plot("Crosses", value_axis, LAYER_AXIS, [cross]),
        Plot("Empty", LAYER_AXIS, value_axis, [], notes=["no rows"]),
        heatmap,
    ]
    with rc_context(RC_PARAMS):
        figure = draw_chart(Chart([panels], ""))
    line_axes, cross_axes, empty_axes, heatmap_axes = figure.axes[:4]
    assert line_axes.lines[0].get_xydata().tolist() == [[0, 1], [1, 3]]
    band_vertices = line_axes.collections[0].get_paths()[0].vertices
    assert set(map(tuple, band_vertices)) == {(0, 0), (0, 2), (1, 2), (1, 5)}
    cross_segments = [segment.get_xydata().tolist() for segment in cross_axes.lines[2:]]
    assert cross_segments == [[[4, 6], [4, 9]], [[1, 7], [5, 7]], [[4, 7]]]
    assert not empty_axes.lines
    assert empty_axes.texts[0].get_text() == "no rows"
    assert heatmap_axes.collections[0].get_array().tolist() == heatmap.values
    assert heatmap_axes.get_ylim() == (4.5, 6.5)
    legend = next(filter(None, (axes.get_legend() for axes in figure.axes)))
    assert [text.get_text() for text in legend.get_texts()] == ["_name $x$", "nothing for b"]
    assert not legend.get_texts()[0].get_parse_math()
