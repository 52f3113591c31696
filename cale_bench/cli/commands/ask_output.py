"""Formats the result of `cale-bench ask` as plain text for a terminal."""

from math import exp

from cale_bench.report.comparison import get_cell_name
from cale_bench.report.labels import format_cell_settings, format_changed_settings, format_fit_notes
from cale_bench.runner.ask import CellReply, LogitLensResult, QuestionResult
from cale_bench.runner.variant import BASELINE_VARIANT
from cale_bench.tasks.user.single_question import PLACEHOLDER_FILE_NAME

MAX_PROMPT_LENGTH = 400  # few-shot prompts are long, so only this many final characters are shown
TOTAL_BAR_WIDTH = 40  # divided among the methods
MIN_BAR_WIDTH = 5


def format_question_result(result: QuestionResult) -> str:
    sections = [
        _format_heading(result),
        _format_answer_table(result),
        _format_logit_lens_table(result),
        _format_notes(result),
    ]
    lines = []
    for section in filter(None, sections):
        lines += [_escape_unprintable(line).rstrip() for line in section]
        lines.append("")
    return "\n".join(lines)


def _format_heading(result: QuestionResult) -> list[str]:
    """Return a line with the model and its settings, and a line with the end of the prompt."""
    run = result.replies[0].run
    model_config = run.record.config.model
    details = [model_config.dtype, "chat template" if model_config.chat else "no chat template"]
    if run.record.dataset != PLACEHOLDER_FILE_NAME:
        details.append(f"{run.record.dataset}'s prompt")
    if changed_settings := format_changed_settings(run, "model", "dataset"):
        details.append(changed_settings)
    lines = [f"{run.record.model} ({', '.join(details)})"]
    prompts = [reply.sample["prompt"] for reply in result.replies if reply.sample]
    if prompts:
        ellipsis = "..." if len(prompts[0]) > MAX_PROMPT_LENGTH else ""
        lines.append(f'Prompt: {ellipsis}"{prompts[0][-MAX_PROMPT_LENGTH:]}"')
    return lines


def _format_answer_table(result: QuestionResult) -> list[str]:
    """Return one line per cell. The answer is the last column, because its display width is unknown."""
    metric = result.replies[0].run.record.metric_names[0]
    rows = [["cell", "settings", metric, "answer"]]
    for reply in result.replies:
        score = ""
        answer = "-"
        if sample := reply.sample:
            answer = f'"{sample["output"].strip() or sample["output"]}"'
            if result.row.answers[0] and metric in sample["scores"]:
                score = f"{sample['scores'][metric]:.2g}"
        rows.append([get_cell_name(reply.run), format_cell_settings(reply.run), score, answer])
    return _align_columns(rows)


def _format_logit_lens_table(result: QuestionResult) -> list[str]:
    """Return one line per block, with the probability of the answer's first token under each method."""
    lens = result.logit_lens
    if not lens:
        return ['No answer has a token for the logit lens. Give one with answer="...".']
    bar_width = max(MIN_BAR_WIDTH, TOTAL_BAR_WIDTH // max(2, len(lens.curves)))
    rows = [["block", *_format_method_names(lens, result.replies)]]
    for block in range(max(map(len, lens.curves.values()))):
        bars = [
            _format_bar(exp(curve[block]), bar_width) if block < len(curve) else "     -"
            for curve in lens.curves.values()
        ]
        rows.append([f"{block:5}", *bars])
    source = f"{get_cell_name(lens.source_reply.run)}'s answer" if lens.source_reply else "the given answer"
    return [
        f'Probability of "{lens.token}", the first token of {source} (logit lens):',
        *_align_columns(rows),
    ]


def _format_method_names(lens: LogitLensResult, replies: list[CellReply]) -> list[str]:
    """Return the name of each curve's method, followed by its settings if the name is not unique."""
    first_run_by_method = {reply.method: reply.run for reply in reversed(replies)}
    names = [
        "none" if method == BASELINE_VARIANT.method else first_run_by_method[method].record.method
        for method in lens.curves
    ]
    return [
        name if names.count(name) == 1 else f"{name} {format_cell_settings(first_run_by_method[method])}"
        for name, method in zip(names, lens.curves, strict=True)
    ]


def _format_bar(probability: float, width: int) -> str:
    return f"{probability:6.1%} {'#' * round(probability * width):{width}}"


def _format_notes(result: QuestionResult) -> list[str]:
    notes = []
    dataset_settings = result.replies[0].run.record.config.dataset.settings
    if result.row.answers[0] and dataset_settings.get("length") == "gold":
        notes.append("Each answer gets as many tokens as the given one has. Leave out answer= to see more.")
    for reply in result.replies:
        notes += format_fit_notes(reply.run) + reply.run.record.notes
        if not reply.sample:
            notes.append(f"{get_cell_name(reply.run)} is undefined: {reply.skip_reason}")
        elif reply.sample["truncated"]:
            notes.append("The end of the context was truncated, so that the prompt fits.")
    return [f"- {note}" for note in dict.fromkeys(notes)]


def _align_columns(rows: list[list[str]]) -> list[str]:
    """Pad `rows` into aligned lines. `rows[0]` is the header; a column that is empty below it is dropped."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return ["  ".join(map(str.ljust, row, widths, strict=True)) for row in zip(*columns, strict=True)]


def _escape_unprintable(text: str) -> str:
    """Replace line breaks and terminal control characters with their Python escape sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
