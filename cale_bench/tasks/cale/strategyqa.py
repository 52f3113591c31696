"""StrategyQA (Geva et al. 2021): yes-or-no questions, with the first annotator's evidence as context."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from cale_bench.metrics.scorer import Scores
from cale_bench.metrics.text import normalize_answer
from cale_bench.tasks.base import DatasetSplits, Row
from cale_bench.tasks.cale.protocol import QuestionTask
from cale_bench.tasks.data.rows import VALIDATION_ROW_COUNT, make_row, split_holdout_rows
from cale_bench.tasks.data.sources import Record, get_local_split_path, read_columns
from cale_bench.utils.download import RemoteArchive
from cale_bench.utils.files import get_cache_directory, read_json

QUESTIONS_FILE = "strategyqa_train.json"
PARAGRAPHS_FILE = "strategyqa_train_paragraphs.json"
# The hub's copy has no evidence paragraphs, so the rows come from AI2's release.
RELEASE_ARCHIVE = RemoteArchive(
    url="https://storage.googleapis.com/ai2i/strategyqa/data/strategyqa_dataset.zip",
    members={
        QUESTIONS_FILE: "sha256:728e28b7d6bdfe6da3a0a5f8c5923113a79063d199e960cfcc9f8a3ab34cd92c",
        PARAGRAPHS_FILE: "sha256:e664979065b2eabfb5412b968c82d532d099e3ad86c9e3de5d3065a016edf96b",
    },
)
VERDICTS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
_VERDICT_OPTIONS = re.compile(r"\byes(?:/| or )no\b|\btrue(?:/| or )false\b")
# "No" is a determiner in "no doubt" and "there is no".
_VERDICT = r"(yes|true|false|(?<!there is )no(?! (?!because|since|as\b|it\b|they\b|s?he\b)\w))\b"
_VERDICT_PATTERNS = re.compile(rf"\banswer(?: is|:)\W+{_VERDICT}"), re.compile(rf"\b{_VERDICT}")
DEFAULT_NEW_TOKENS = {"first_word": 4, "sentence": 32}
MISSING_EVIDENCE_NOTE = (
    "data_dir has no StrategyQA evidence paragraphs, so the contexts are the annotators' short facts. "
    "That is an easier task than the paper's."
)


@dataclass(frozen=True, kw_only=True)
class StrategyQA(QuestionTask):
    cache_id = "StrategyQA"
    default_test_row_count = 1790  # all 2,290, less the validation rows
    scoring_settings: ClassVar[Mapping[str, Any]] = {**QuestionTask.scoring_settings, "verdict": "first_word"}

    verdict: Literal["auto", "first_word", "sentence"] = "auto"
    max_new_tokens: int | None = None  # type: ignore[assignment]  # `resolve_defaults` replaces None

    def resolve_defaults(self, chat: bool) -> Self:
        """Resolve `verdict` and `max_new_tokens`, and set `length` to "free".

        `length=gold` selects the paper's scoring, as on the other datasets: here, that of the first word.
        """
        verdict = self.verdict
        if verdict == "auto":
            verdict = "sentence" if chat and self.length != "gold" else "first_word"
        max_new_tokens = self.max_new_tokens or DEFAULT_NEW_TOKENS[verdict]
        return replace(self, length="free", verdict=verdict, max_new_tokens=max_new_tokens)

    def load_splits(self, data_dir: Path | None) -> DatasetSplits:
        directory = (data_dir or get_cache_directory()) / "strategyqa"
        has_evidence = all((directory / name).exists() for name in RELEASE_ARCHIVE.members)
        if data_dir and not has_evidence:
            test, validation = split_holdout_rows(_read_rows_with_facts(data_dir), VALIDATION_ROW_COUNT)
            return DatasetSplits(test, validation, notes=[MISSING_EVIDENCE_NOTE], as_published=False)
        if not has_evidence:
            RELEASE_ARCHIVE.extract_members(directory)
        test, validation = split_holdout_rows(_read_rows_with_evidence(directory), VALIDATION_ROW_COUNT)
        return DatasetSplits(test, validation)

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("acc",)

    @property
    def fit_metrics(self) -> tuple[str, ...]:
        return self.metrics

    def format_target(self, row: Row) -> str:
        return row.answers[0].capitalize()

    def get_stop_pattern(self, chat: bool) -> None:
        return None

    def extract_prediction(self, output: str) -> str:
        if self.verdict == "sentence":
            verdict = _find_verdict(output)
            if verdict:
                return verdict
        return normalize_answer(output).partition(" ")[0]

    def score_prediction(self, prediction: str, answers: Sequence[str]) -> Scores:
        return {"acc": float(VERDICTS.get(prediction) == answers[0])}


def _find_verdict(output: str) -> str | None:
    """Return the yes, no, true or false that follows "answer is", else the first one, else None."""
    text = _VERDICT_OPTIONS.sub("", output.lower()).replace("not true", "false").replace("not false", "true")
    for pattern in _VERDICT_PATTERNS:
        if match := pattern.search(text):
            return match[1]
    return None


def _read_rows_with_evidence(directory: Path) -> list[Row]:
    """Read AI2's release from `directory`. A row's context is its evidence paragraphs."""
    records = read_json(directory / QUESTIONS_FILE)
    paragraphs = read_json(directory / PARAGRAPHS_FILE)
    rows = []
    for record in records:
        passages = [paragraphs[paragraph_id]["content"] for paragraph_id in _list_evidence_ids(record)]
        rows.append(_create_row(record, passages))
    return rows


def _read_rows_with_facts(data_dir: Path) -> list[Row]:
    """Read the hub's copy from `data_dir`. A row's context is the annotators' facts."""
    path = get_local_split_path(data_dir, "strategyqa", "train")
    records = read_columns(path, ["qid", "question", "answer", "facts"])
    return [_create_row(record, list(map(_add_final_punctuation, record["facts"]))) for record in records]


def _create_row(record: Record, passages: list[str]) -> Row:
    answer = "yes" if record["answer"] else "no"
    return make_row(record["question"], " ".join(passages), [answer], record["qid"])


def _add_final_punctuation(fact: str) -> str:
    fact = fact.strip()
    return fact if fact.rstrip("\"'\u201d)").endswith((".", "!", "?")) else f"{fact}."


def _list_evidence_ids(record: Record) -> list[str]:
    """Return the first annotator's distinct paragraph ids, in order."""
    paragraph_ids: list[str] = []
    for step in record["evidence"][0]:
        for evidence in step:
            if isinstance(evidence, list):  # otherwise a label such as "no_evidence"
                paragraph_ids += evidence
    return list(dict.fromkeys(paragraph_ids))
