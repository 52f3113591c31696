"""The HTML report, opened from disk in headless Chromium."""

import base64
import io
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from matplotlib.figure import Figure
from playwright.sync_api import expect, sync_playwright

from cale_bench.report.comparison import compare_runs
from cale_bench.report.formats.html.document import FigureImage, render_html
from cale_bench.report.formatted_table import (
    SIGNIFICANCE_MARKER,
    FormattedTable,
    TableColumn,
    TableEntry,
    TableSection,
)
from cale_bench.store.run import BASELINE_CELL_NAME, Run, find_runs
from tests.support.run_records import build_run_record

# Playwright already disables the sandbox, which is required when running as root.
CHROMIUM_ARGUMENTS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
MARKUP_TEXT = "</script><script>window.ran=1</script><!-- <img src=x> \"'&amp; =1+1 | % _ {{ 7 }} \u2028 é😀"


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        pytest.skip("the HTML report is tested in chromium, which is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def report_opener(browser, tmp_path):
    """A function that renders and opens a report. Teardown asserts no script errors and no other requests."""
    context = browser.new_context(offline=True)
    errors = []
    requests = []
    path = tmp_path / "report.html"

    def open_report(*tables, images=()):
        path.write_text(render_html(tables, images), encoding="utf-8")
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url.partition("#")[0]))
        page.goto(path.as_uri())
        return page

    yield open_report
    context.close()
    assert not errors
    assert set(requests) == {path.as_uri()}


@pytest.fixture
def run_factory(tmp_path):
    """A function that stores a complete run with the given samples."""

    def save_run(method, samples, **overrides):
        fields = {"id": method, "model": "toy", "dataset": "quiz", "method": method, "created": "today"}
        record = build_run_record(**fields | {"n": len(samples), "metric_names": ["em", "f1"]} | overrides)
        record.config.out = "/private"
        run = Run(tmp_path / method, record)
        run.save_as_complete(samples)
        return run

    return save_run


def build_sample(row_id, em, f1=0.5, **overrides):
    prediction = overrides.get("prediction", f"answer {row_id}" if em else f"guess {row_id}")
    return {
        "id": row_id,
        "group": row_id,
        "prompt": f"question {row_id}",
        "answers": [f"gold {row_id}"],
        "prediction": prediction,
        "output": prediction,
        "stop": "eos",
        "truncated": False,
        "scores": {"em": em, "f1": f1},
        **overrides,
    }


def compute_results(*runs):
    return [result for comparison in compare_runs(runs, BASELINE_CELL_NAME) for result in comparison.results]


def build_table(results):
    rows = [[TableEntry(f"{result.run.record.method} {result.metric}", result=result)] for result in results]
    return FormattedTable("Scores", [TableColumn("score")], [TableSection("", rows)], [])


@pytest.fixture
def quiz_results(run_factory):
    """On em, a and b are fixed and c is broken. On f1, only d is broken. The runs' row orders differ."""
    baseline_samples = [
        build_sample("a", 0),
        build_sample("b", 0),
        build_sample("c", 1),
        build_sample("d", 1, 0.75),
        build_sample("e", 0),
    ]
    method_samples = [
        build_sample("e", 0),
        build_sample("d", 1, 0.25),
        build_sample("c", 0),
        build_sample("b", 1),
        build_sample("a", 1),
    ]
    return compute_results(run_factory("none", baseline_samples), run_factory("cale", method_samples))


def open_score(page, name):
    page.get_by_role("button", name=name, exact=True).click()
    expect(page.locator("#samples")).to_be_visible()


def select_outcome(page, outcome):
    page.locator(f"label.{outcome}").click()


def read_row_ids(page):
    return page.locator("article h3").all_text_contents()


def read_outcome_counts(page):
    return page.locator("#outcome-filter label").all_inner_texts()


def test_table_and_figure_are_rendered(report_opener):
    columns = [
        TableColumn("method", is_numeric=False),
        TableColumn("em", "NQ"),
        TableColumn("f1", "NQ"),
        TableColumn("em", "SQuAD"),
    ]
    row = [
        TableEntry("CaLE"),
        TableEntry("1.0", is_best=True, is_significant=True, annotation="2.0"),
        TableEntry("3.0"),
        TableEntry("-"),
    ]
    png = io.BytesIO()
    Figure(figsize=(1, 1), dpi=40).savefig(png)
    table = FormattedTable(
        "Title", columns, [TableSection("Greedy", [row]), TableSection("", [row])], ["A note."]
    )
    page = report_opener(table, images=[FigureImage("Layers", "By layer.", png.getvalue())])
    groups = page.locator(".groups > *").evaluate_all(
        "cells => cells.map(cell => [cell.textContent, cell.colSpan])"
    )
    assert groups == [["", 1], ["NQ", 2], ["SQuAD", 1]]
    assert page.locator("th[scope=col]").all_inner_texts() == ["method", "em", "f1", "em"]
    assert page.locator("tbody th").all_inner_texts() == ["Greedy"]
    assert (
        page.locator("tbody td").all_text_contents()
        == ["CaLE", f"1.0{SIGNIFICANCE_MARKER} (2.0)", "3.0", "-"] * 2
    )
    assert page.locator("td b").all_inner_texts() == ["1.0"] * 2
    expect(page.locator("tbody td").nth(1)).to_have_css("text-align", "right")
    assert page.locator("main :is(h2, li, figcaption)").all_inner_texts() == [
        "Title",
        "A note.",
        "Layers",
        "By layer.",
    ]
    expect(page.locator("img")).to_have_js_property("naturalWidth", 40)


def test_lower_memorised_score_counts_as_fixed(report_opener, run_factory):
    runs = [
        run_factory(method, [build_sample("a", 0, scores={"memorised": score})], metric_names=["memorised"])
        for method, score in [("none", 1), ("cale", 0)]
    ]
    page = report_opener(build_table(compute_results(*runs)))
    open_score(page, "cale memorised")
    assert page.locator(".outcome").all_inner_texts() == ["fixed -100"]


def test_samples_are_paired_by_id_on_the_selected_metric(report_opener, quiz_results):
    page = report_opener(
        build_table(result for result in quiz_results if result.baseline)
    )  # no entry shows the baseline
    open_score(page, "cale em")
    assert read_outcome_counts(page) == ["Changed 3", "Fixed 2", "Broken 1", "Same 2", "All 5"]
    assert read_row_ids(page) == ["c", "b", "a"]
    select_outcome(page, "fixed")
    assert read_row_ids(page) == ["b", "a"]
    select_outcome(page, "broken")
    assert page.locator(".output-panel .text").all_inner_texts() == ["answer c", "guess c"]
    left, right = (panel.bounding_box() for panel in page.locator(".output-panel").all())
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] <= right["x"]
    expect(page.locator(".gold")).to_contain_text("gold c")
    page.get_by_role("button", name="Close").click()
    open_score(page, "cale f1")
    assert read_row_ids(page) == ["d"]
    assert page.locator(".output-panel h4 b, .outcome").all_inner_texts() == ["broken -50", "f1 75", "f1 25"]


def test_dialog_shows_statistics_settings_and_fit(report_opener, run_factory):
    search = {"score": 60, "baseline": 50, "trials": 3, "dataset": "quiz", "metric": "em"}
    baseline_run = run_factory("none", [build_sample(str(row), int(6 <= row < 9)) for row in range(10)])
    method_run = run_factory(
        "cale",
        [build_sample(str(row), int(row < 8)) for row in range(10)],
        changed={"method.alpha": 2.0},
        fit={"layer": 7, "ids": ["x", "y"], "search": search},
        notes=["Alpha is assumed."],
    )
    page = report_opener(build_table(compute_results(baseline_run, method_run)))
    open_score(page, "cale em")
    score, difference, p_value, row_count = map(str.strip, page.locator(".statistics dd").all_inner_texts())
    assert (score, difference[:8], p_value, row_count) == ("80.00 [49.0, 94.3]", "+50.00 [", "0.125", "10")
    expect(page.locator("#viewer-title")).to_contain_text("cale+greedy method.alpha=2 -> layer=7")
    for text in ("layer=7 chosen from 3 trials on 2 quiz validation rows", "Alpha is assumed.", "float32"):
        expect(page.locator("#score-details")).to_contain_text(text)
    assert "/private" not in page.content()


def test_run_without_baseline_lists_unpaired_samples(report_opener, quiz_results):
    page = report_opener(build_table(quiz_results))
    open_score(page, "none em")
    assert read_row_ids(page) == list("abcde")
    assert page.locator(".output-panel").count() == 5
    expect(page.locator("#outcome-filter")).to_be_hidden()
    page.select_option("#order", "highest")
    assert read_row_ids(page) == list("cdabe")


def test_missing_score_shows_its_reason(report_opener, run_factory):
    incomplete_run = run_factory("cale", [build_sample("a", 1)], n=2)
    page = report_opener(
        build_table(
            compute_results(run_factory("none", [build_sample("a", 1), build_sample("b", 1)]), incomplete_run)
        )
    )
    open_score(page, "none em")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="cale em").click()
    expect(page.locator("dialog .reason")).to_have_text("unfinished: run its command again")
    expect(page.locator("#samples")).to_be_hidden()


def test_search_is_literal_and_includes_baseline_and_collapsed_text(report_opener, run_factory):
    long_prompt = "A Needle (1+1) " + "pad " * 200
    baseline_samples = [
        build_sample("a", 0, prediction="needle"),
        build_sample("b", 0, prompt=long_prompt),
        build_sample("c", 0),
    ]
    method_samples = [
        build_sample("a", 1),
        build_sample("b", 0, prompt=long_prompt),
        build_sample("c", 0, prediction="11"),
    ]
    page = report_opener(
        build_table(
            compute_results(run_factory("none", baseline_samples), run_factory("cale", method_samples))
        )
    )
    open_score(page, "cale em")
    page.fill("#search", "NEEDLE")
    assert read_outcome_counts(page) == ["Changed 1", "Fixed 1", "Broken 0", "Same 1", "All 2"]
    page.fill("#search", "(1+1")
    expect(page.locator("#range")).to_contain_text("All has 1")
    select_outcome(page, "all")
    assert read_row_ids(page) == ["b"]
    assert page.locator("mark:visible").all_inner_texts() == ["(1+1"]
    page.fill("#search", "needle")
    page.select_option("#scope", "outputs")
    assert read_row_ids(page) == ["a"]


def test_card_shows_prompts_flags_and_full_output(report_opener, run_factory):
    long_prompt = "start " + "pad " * 200 + "end?"
    truncated_sample = build_sample(
        "a", 1, prompt=long_prompt, truncated=True, stop="length", prediction="", output="\nmore"
    )
    baseline_run = run_factory("none", [build_sample("a", 0), build_sample("b", 0)])
    page = report_opener(
        build_table(
            compute_results(baseline_run, run_factory("cale", [truncated_sample, build_sample("b", 1)]))
        )
    )
    open_score(page, "cale em")
    different_prompt_card, same_prompt_card = page.locator("article").all()
    assert same_prompt_card.locator(".prompt .text").all_inner_texts() == ["question b"]
    baseline_prompt, excerpt = different_prompt_card.locator(".prompt .text:visible").all_inner_texts()
    assert baseline_prompt == "question a"
    assert excerpt.endswith("end?")
    assert "start" not in excerpt
    for summary in different_prompt_card.locator("summary").all():
        summary.click()
    assert different_prompt_card.locator(".prompt .text:visible").all_inner_texts() == [
        "question a",
        long_prompt,
    ]
    assert different_prompt_card.locator(".flags").all_inner_texts() == [
        "ended by EOS",
        "at token limit · context truncated",
    ]
    assert different_prompt_card.locator(
        ".output-panel i, .output-panel details .text"
    ).all_text_contents() == ["empty", "\nmore"]


def test_card_shows_choices_and_weight(report_opener, run_factory):
    def store_choice_run(method, logprobs):
        row = {"prompt": "Pick", "answers": ["yes"], "choices": ["no", "yes"], "truncated": False}
        outputs = {"logprobs": logprobs, "scores": {"acc": float(logprobs[1] > logprobs[0])}}
        rows = [
            row | outputs | {"id": name, "group": name, "weights": {"acc": weight}}
            for name, weight in (("a", 3), ("b", 1))
        ]
        return run_factory(method, rows, metric_names=["acc"])

    page = report_opener(
        build_table(
            compute_results(store_choice_run("none", [-1.0, -2.5]), store_choice_run("cale", [-3.0, -0.25]))
        )
    )
    open_score(page, "cale acc")
    card = page.locator("article").first
    assert card.locator("td.numeric").all_inner_texts() == ["-1.00", "-2.50", "-3.00", "-0.25"]
    assert card.locator(".predicted .text").all_inner_texts() == ["no", "yes"]
    assert card.locator("td:has(.tag) .text").all_inner_texts() == ["yes", "yes"]
    expect(card.locator("header")).to_contain_text("weight 1.50")


def test_markup_in_text_is_escaped(report_opener, run_factory):
    text = MARKUP_TEXT + "\ud800"
    escaped = MARKUP_TEXT + "\\ud800"
    row = build_sample(MARKUP_TEXT, 1, prompt=MARKUP_TEXT, prediction=MARKUP_TEXT, answers=[MARKUP_TEXT])
    run = run_factory("cale", [row], model=text, decoder=text, notes=[text], changed={"method.x": text})
    result = compute_results(run)[0]
    entries = [
        TableEntry(text, annotation=text, result=result),
        TableEntry("-", result=replace(result, missing_reason=text)),
    ]
    table = FormattedTable(text, [TableColumn(text, text)] * 2, [TableSection(text, [entries])], [text])
    page = report_opener(table, images=[FigureImage(text, text, b"")] * 2)
    text_elements = page.locator("main :is(h2, th, li, figcaption), nav a, td:first-child > button")
    assert text_elements.all_text_contents() == [escaped] * 14
    assert page.get_attribute("button[title]", "title") == page.get_attribute("img", "alt") == escaped
    page.locator("main button").last.click()
    expect(page.locator("article")).to_be_visible()
    assert page.locator("#score-details :is(.reason, li)").all_text_contents() == [escaped] * 2
    title = page.text_content("#viewer-title")  # it shows only a prefix of a long setting
    assert (title.count(escaped), title.count(MARKUP_TEXT[:12])) == (2, 3)
    assert page.locator("article :is(h3, .text)").all_text_contents() == [MARKUP_TEXT] * 4
    page.fill("#search", MARKUP_TEXT[:60])
    assert page.locator("mark").all_text_contents() == [MARKUP_TEXT[:60]] * 4
    assert page.evaluate("[window.ran, document.images.length]") == [None, 2]


def test_content_security_policy_blocks_other_scripts(report_opener, quiz_results, tmp_path):
    page = report_opener(build_table(quiz_results))
    path = tmp_path / "report.html"
    html = path.read_text(encoding="utf-8")
    path.write_text(html.replace("<main>", "<script>window.ran=1</script><main>"), encoding="utf-8")
    page.reload()
    open_score(page, "cale em")
    assert page.evaluate("window.ran") is None


def test_keyboard_navigation_reaches_every_page(report_opener, run_factory):
    row_ids = [f"row{index}" for index in range(60)]
    page = report_opener(
        build_table(compute_results(run_factory("none", [build_sample(row_id, 1) for row_id in row_ids])))
    )
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#range")).to_have_text("1 to 25 of 60")
    visited_ids = read_row_ids(page)
    page.keyboard.press("/")
    expect(page.locator("#search")).to_be_focused()
    page.focus("#next")
    for _ in range(2):
        page.keyboard.press("Enter")
        visited_ids += read_row_ids(page)
    page.keyboard.press("Enter")
    assert visited_ids == row_ids
    assert read_row_ids(page) == row_ids[50:]
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="none em")).to_be_focused()


def test_url_fragment_identifies_the_open_score(report_opener, quiz_results):
    page = report_opener(build_table(quiz_results))
    open_score(page, "cale f1")
    page.reload()
    expect(page.locator("article h3")).to_have_text(["d"])
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()


def test_narrow_viewport_has_no_horizontal_overflow_and_supports_dark_mode(report_opener, run_factory):
    run = run_factory("none", [build_sample("a", 1, prompt="x" * 250, prediction="y" * 500)])
    wide_table = FormattedTable(
        "z" * 200, [TableColumn("wide")] * 30, [TableSection("", [[TableEntry("100.00")] * 30])], []
    )
    page = report_opener(build_table(compute_results(run)), wide_table)
    page.set_viewport_size({"width": 360, "height": 700})
    open_score(page, "none em")
    assert page.locator("html, dialog").evaluate_all("nodes => nodes.map(node => node.scrollWidth)") == [
        360,
        360,
    ]
    expect(page.locator("dialog")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("dialog")).not_to_have_css("background-color", "rgb(255, 255, 255)")


def test_shared_values_are_embedded_once(report_opener, run_factory):
    def generate_incompressible_text(seed):
        return base64.b64encode(random.Random(seed).randbytes(6000)).decode()

    def store_random_run(method, seeds):
        return run_factory(
            method,
            [
                build_sample(str(row), 1, prompt=generate_incompressible_text(seed))
                for row, seed in enumerate(seeds)
            ],
        )

    disjoint_runs = [store_random_run("a", range(40)), store_random_run("b", range(40, 80))]
    overlapping_run = store_random_run("c", range(60, 20, -1))
    disjoint_table = build_table(compute_results(*disjoint_runs))
    overlapping_table = build_table(compute_results(*disjoint_runs, overlapping_run))
    assert len(render_html([overlapping_table] * 2, [])) < 1.03 * len(render_html([disjoint_table], []))
    page = report_opener(overlapping_table)
    open_score(page, "c em")
    assert page.locator(".prompt details .text").all_text_contents() == list(
        map(generate_incompressible_text, range(60, 35, -1))
    )


@pytest.mark.slow
def test_samples_of_a_real_run_are_shown(report_opener, tiny_cli, tmp_path):
    tiny_cli("method=cale_a", "method.layer=1", "decoder=cad", "limit=6")
    result = next(result for result in compute_results(*find_runs(tmp_path / "runs")) if result.baseline)
    page = report_opener(build_table([result]))
    open_score(page, "cale_a em")
    select_outcome(page, "all")
    baseline_predictions = {sample["id"]: sample["prediction"] for sample in result.baseline.read_samples()}
    pairs = [
        (baseline_predictions[sample["id"]], sample["prediction"]) for sample in result.run.read_samples()
    ]
    assert page.locator(".output-panel > :is(.text, i)").all_text_contents() == [
        text if text.strip() else "empty" for pair in pairs for text in pair
    ]


@pytest.mark.slow
def test_render_html_does_not_import_torch():
    code = (
        "import sys; from cale_bench.report.formats.html.document import render_html; "
        "render_html([], []); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
