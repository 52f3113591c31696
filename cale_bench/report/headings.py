"""Makes the headings of a report unique. A heading that is already unique is not changed."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from cale_bench.report.comparison import Comparison, get_prompt_name
from cale_bench.report.paper_table import PaperTable
from cale_bench.report.staleness import DIGEST_LENGTH, format_timestamp
from cale_bench.report.summary import format_title
from cale_bench.store.run import Run
from cale_bench.utils.hashing import compute_digest
from cale_bench.utils.number_format import format_count

HeadingDetails = dict[str, str]  # by name, the text that a heading shows for it
MAX_VALUE_LENGTH = 40
# Settings that do not separate comparisons, or that have a separate heading detail.
IGNORED_SETTINGS = {"model.revision", "model.amateur", "model.gpus", "dataset.prompt"}


def get_comparison_headings(comparisons: Sequence[Comparison]) -> list[str]:
    return disambiguate_headings(comparisons, list(map(format_title, comparisons)), _describe_comparisons)


def get_table_headings(tables: Sequence[PaperTable]) -> list[str]:
    return disambiguate_headings(tables, [table.manifest.title for table in tables], _describe_tables)


def disambiguate_headings[Item](
    items: Sequence[Item], titles: Sequence[str], describe_items: Callable[[list[Item]], list[list[str]]]
) -> list[str]:
    """Append details to equal `titles`, and a number if those are equal too.

    `describe_items` takes the items that share a title, and returns the details of each.
    """
    headings = list(titles)
    for indices in _find_duplicates(headings):
        descriptions = describe_items([items[index] for index in indices])
        for index, details in zip(indices, descriptions, strict=True):
            if text := ", ".join(filter(None, details)):
                headings[index] += f": {text}"
    for indices in _find_duplicates(headings):
        for number, index in enumerate(indices, 1):
            headings[index] += f" ({number} of {len(indices)})"
    return headings


def _find_duplicates(texts: Sequence[str]) -> list[list[int]]:
    """Return the indices of each repeated text. Markdown, LaTeX and HTML all collapse whitespace."""
    indices_by_text = defaultdict(list)
    for index, text in enumerate(texts):
        indices_by_text[" ".join(text.split())].append(index)
    return [indices for indices in indices_by_text.values() if len(indices) > 1]


def _select_differences(detail_sets: Sequence[HeadingDetails]) -> list[list[str]]:
    """Return, for each set, the details that differ from those of some other set."""
    return [
        [
            text
            for name, text in details.items()
            if any(other_details.get(name) != text for other_details in detail_sets)
        ]
        for details in detail_sets
    ]


def _describe_comparisons(comparisons: list[Comparison]) -> list[list[str]]:
    detail_sets = [_get_comparison_details(comparison) for comparison in comparisons]
    row_counts = [details["row_count"] for details in detail_sets]
    _add_row_digests(detail_sets, [comparison.runs for comparison in comparisons], keys=row_counts)
    descriptions = []
    for comparison, details, differences in zip(
        comparisons, detail_sets, _select_differences(detail_sets), strict=True
    ):
        if detail_sets.count(details) > 1:  # the code changed, which only this digest records
            differences.append(f"comparison {comparison.runs[0].record.comparison[:DIGEST_LENGTH]}")
        created = min(run.record.created for run in comparison.runs)
        descriptions.append([*differences, format_timestamp(created)])
    return descriptions


def _get_comparison_details(comparison: Comparison) -> HeadingDetails:
    record = min(comparison.runs, key=lambda run: run.record.created).record
    details = {
        "revision": f"model revision {record.config.model.revision[:DIGEST_LENGTH]}",
        "row_count": format_count(max(run.record.n for run in comparison.runs), "row"),
    }
    for group in "model", "dataset":
        for key, value in record.config.get_component_settings(group).items():
            name = f"{group}.{key}"
            if name not in IGNORED_SETTINGS and value is not None:
                details[name] = _format_setting(name, value)
    details["release"] = f"cale-bench {record.versions.cale_bench}"
    return details


def _describe_tables(tables: list[PaperTable]) -> list[list[str]]:
    detail_sets = [_get_table_details(table) for table in tables]
    run_sets = [list(table.runs.values()) for table in tables]
    _add_row_digests(detail_sets, run_sets, keys=list(map(repr, detail_sets)))
    descriptions = []
    for table, details, differences in zip(
        tables, detail_sets, _select_differences(detail_sets), strict=True
    ):
        if detail_sets.count(details) > 1:
            differences.append(table.manifest.build)
        descriptions.append([*differences, format_timestamp(table.created)])
    return descriptions


def _get_table_details(table: PaperTable) -> HeadingDetails:
    models = dict.fromkeys(position.model for position in table.manifest.places)
    revisions = dict.fromkeys(run.record.config.model.revision[:DIGEST_LENGTH] for run in table.runs.values())
    details = {"models": " and ".join(models)}
    if revisions:
        details["revision"] = f"model revision {' and '.join(revisions)}"
    if table.runs:
        details["row_count"] = format_count(max(run.record.n for run in table.runs.values()), "row")
    return details | {name: _format_setting(name, value) for name, value in table.manifest.settings.items()}


def _format_setting(name: str, value: object) -> str:
    text = " ".join(str(value).split())
    if len(text) > MAX_VALUE_LENGTH:
        text = f"{text[:MAX_VALUE_LENGTH]}... ({compute_digest(value)[:DIGEST_LENGTH]})"
    return f"{name}={text}"


def _add_row_digests(
    detail_sets: list[HeadingDetails], run_sets: Sequence[Sequence[Run]], keys: Sequence[str]
) -> None:
    """Add the detail `rows` to the sets that have equal `keys` and different rows."""
    for indices in _find_duplicates(keys):
        digests = {}
        for index in indices:
            if digest := _compute_row_digest(run_sets[index]):
                digests[index] = digest
        if len(set(digests.values())) > 1:
            for index, digest in digests.items():
                detail_sets[index]["rows"] = f"row digest {digest}"


def _compute_row_digest(runs: Sequence[Run]) -> str | None:
    """Hash the ids, prompts and answers of one complete run per comparison. Return None if there is none."""
    runs_by_comparison = {
        run.record.comparison: run
        for run in runs
        if run.record.complete and get_prompt_name(run) == "default"
    }
    row_digests = {
        compute_digest([sample.get(key) for key in ("id", "prompt", "answers", "choices")])
        for run in runs_by_comparison.values()
        for sample in run.read_samples()
    }
    return compute_digest(sorted(row_digests))[:DIGEST_LENGTH] if row_digests else None
