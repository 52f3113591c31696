"""Scores IFEval with lm-eval's instruction checkers, made deterministic so that only the output matters."""

import logging
import random
import string
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from cale_bench.metrics.scorer import FetchedScorer, Scorer, Scores
from cale_bench.store.schema import Sample
from cale_bench.utils.download import RemoteArchive
from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import get_cache_directory
from cale_bench.utils.hashing import compute_digest

VERSION = 1
PUNKT_FILES = ("abbrev_types.txt", "collocations.tab", "ortho_context.tab", "sent_starters.txt")
PUNKT_ARCHIVE = RemoteArchive(
    url="https://raw.githubusercontent.com/nltk/nltk_data/550b6625bcef1f2abff2ff770a5a0d272c9c6b2a"
    "/packages/tokenizers/punkt_tab.zip",
    checksum="sha256:e57f64187974277726a3417ca6f181ec5403676c717672eef6a748a7b20e0106",
    members=dict.fromkeys(f"punkt_tab/english/{name}" for name in PUNKT_FILES),
)


@dataclass(frozen=True)
class InstructionFollowingScorer(Scorer):
    @property
    def metrics(self) -> tuple[str, ...]:
        return ("prompt_acc", "inst_acc", "prompt_acc_loose", "inst_acc_loose")

    def fetch_files(self, data_dir: Path | None) -> FetchedScorer:
        _install_punkt_data(data_dir)
        return FetchedScorer(compute_digest(VERSION, version("lm-eval")), lambda device: self._score_samples)

    def _score_samples(self, samples: Sequence[Sample]) -> list[Scores]:
        scores = []
        for sample in samples:
            strict, loose = evaluate_instructions(sample["prediction"], **sample["reference"])
            values = float(all(strict)), fmean(strict), float(all(loose)), fmean(loose)
            scores.append(dict(zip(self.metrics, values, strict=True)))
        return scores


def evaluate_instructions(
    response: str, prompt: str, instructions: list[dict[str, Any]]
) -> tuple[list[bool], list[bool]]:
    """Return whether `response` follows each instruction, under the strict and the loose criterion."""
    from langdetect import DetectorFactory
    from lm_eval.tasks.ifeval import utils

    DetectorFactory.seed = 0  # each detection starts from the seed, so the order of the texts does not matter
    logging.getLogger("lm_eval.tasks.ifeval").setLevel(logging.CRITICAL)  # it logs texts with no letters
    deterministic_instructions = [
        _make_instruction_deterministic(instruction["id"], instruction["kwargs"])
        for instruction in instructions
    ]
    instruction_ids, arguments = zip(*deterministic_instructions, strict=True)
    example = utils.InputExample(
        key=0, instruction_id_list=list(instruction_ids), prompt=prompt, kwargs=list(arguments)
    )
    random_state = random.getstate()
    strict = utils.test_instruction_following_strict(example, response).follow_instruction_list
    loose = utils.test_instruction_following_loose(example, response).follow_instruction_list
    if random.getstate() != random_state:
        raise BenchError(
            "an IFEval checker chose a random value for a missing argument. "
            f"Correct the kwargs of {prompt[:50]!r}."
        )
    return strict, loose


def _make_instruction_deterministic(
    instruction_id: str, arguments: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Replace a letter count of a non-letter, such as `#` or `!`, by the equivalent keyword count.

    The letter checker would count a random letter instead.
    """
    if instruction_id != "keywords:letter_frequency" or arguments["letter"] in string.ascii_letters:
        return instruction_id, arguments
    return "keywords:frequency", {
        "keyword": arguments["letter"],
        "frequency": arguments["let_frequency"],
        "relation": arguments["let_relation"],
    }


def _install_punkt_data(data_dir: Path | None) -> None:
    """Make NLTK's sentence splitter available. Otherwise importing the checkers downloads an unpinned one."""
    import nltk

    cache_directory = get_cache_directory() / "nltk_data"
    search_directories = [cache_directory]
    if data_dir:
        search_directories.append(data_dir / "nltk_data")
    for directory in search_directories:
        search_path = str(directory.resolve())
        if search_path not in nltk.data.path:
            nltk.data.path.insert(0, search_path)
    try:
        for name in PUNKT_ARCHIVE.members:
            nltk.data.find(f"tokenizers/{name}")
    except LookupError:
        PUNKT_ARCHIVE.extract_members(cache_directory / "tokenizers")
