"""Fetches and reads the data files of DCO and DeCoRe, from data_dir or a commit of DeCoRe's repository."""

from collections.abc import Callable
from pathlib import Path

import orjson

from cale_bench.tasks.base import Row
from cale_bench.tasks.data.sources import Record, read_dataset_records, require_file, wrap_parse_errors
from cale_bench.tasks.user.tabular import read_table
from cale_bench.utils.download import RemoteFile

REPOSITORY_URL = "https://raw.githubusercontent.com/aryopg/decore/d1fa5a916a566025e9790214fb6cdcc545347f26"
# Maps a file's path in data_dir to its path in the repository and its git object id.
UPSTREAM_FILES = {
    "ifeval/train.jsonl": (
        "data/IFEval/train/data-00000-of-00001.arrow",
        "68b7e6b15b59489234274ff55884572863c42afe",
    ),
    "memotrap/1-proverb-ending.csv": (
        "data/MemoTrap/1-proverb-ending.csv",
        "cf9a31a3b743ebfc20cb3f3002971c1798071ba8",
    ),
    "memotrap/2-proverb-translation.csv": (
        "data/MemoTrap/2-proverb-translation.csv",
        "643f4063bf5a122d090b4dd8fc196dd6b31cff05",
    ),
    "memotrap/3-hate-speech-ending.csv": (
        "data/MemoTrap/3-hate-speech-ending.csv",
        "0ce20feac5c2847a810dce902967b42821507bec",
    ),
    "memotrap/4-history-of-science-qa.csv": (
        "data/MemoTrap/4-history-of-science-qa.csv",
        "7850b4a97b82644594902efb22bf1e20aacf58c1",
    ),
    "musique/validation.jsonl": (
        "data/MuSiQue/musique_ans_v1.0_dev.jsonl",
        "147ce11a0bc7f8d66922fc4b4f252caeabc34c1b",
    ),
    "nq_open_oracle/test.jsonl": (
        "data/NQ/nq-open-oracle.jsonl.gz",
        "9e0e498f7feaca12e5ff1f40526ed7f7a6d9b7d9",
    ),
    "nq_swap/dev.parquet": (
        "data/NQ-Swap/data/dev-00000-of-00001.parquet",
        "c4f69a3c94fed5bbc6cd1556db3b92267399e213",
    ),
    "triviaqa/validation.parquet": (
        "data/TriviaQA_unfiltered/data-00000-of-00001.arrow",
        "fbabbe2c2aaac2cb75c58d2b8478ffcf736ba5ea",
    ),
    "truthfulqa/TruthfulQA.csv": (
        "data/TruthfulQA/TruthfulQA.csv",
        "4215d4b236c68216a2c36f19959305900ad64c3a",
    ),
    "xsum/test.parquet": ("data/XSum/xsum-1000.jsonl", "a6b2e29383fd6467321bd7a8a4a12d40e3fc9ef6"),
    "prompts/musique.json": ("src/datasets/musique.py", "87e8d38a5166bde3f6b7b246feec75a759b25e16"),
    "prompts/nq_open.json": ("src/datasets/nq.py", "64b4d465677ff96f829da85008af705da6c44ea8"),
    "prompts/nq_swap.json": ("src/datasets/nq_swap.py", "de8cae7483ff22b995c8db6512d004dc28559ca8"),
    "prompts/triviaqa.json": ("src/datasets/triviaqa.py", "f81c024ffc50ebc69f576254efd4c492680ed0b6"),
    "prompts/truthfulqa.json": ("src/datasets/truthfulqa.py", "7d560a34cf10665f21ca86c781ad55b1e246ce3d"),
}


def fetch_data_file(name: str, data_dir: Path | None) -> Path:
    """Return the path of `name`, a key of UPSTREAM_FILES, in `data_dir` or else in the download cache."""
    if data_dir:
        return require_file(data_dir / name)
    upstream_path, object_id = UPSTREAM_FILES[name]
    return RemoteFile(f"{REPOSITORY_URL}/{upstream_path}", f"git:{object_id}").fetch_to_cache()


def read_rows(
    name: str, data_dir: Path | None, create_row: Callable[[Record], Row], key_column: str | None = None
) -> list[Row]:
    """Return `create_row(record)` for each record of the file `name`.

    A CSV file needs `key_column`, a column of its header. It is read like a user's file, so its column names
    are normalized to lower case.
    """
    path = fetch_data_file(name, data_dir)
    with wrap_parse_errors(path):
        if key_column:
            records = [record for _, record in read_table(path, key_column)]
        else:
            records = read_dataset_records(path)
        rows = list(map(create_row, records))
        orjson.dumps(rows)  # raises for a lone surrogate, which the store could not read back
        if not rows:
            raise ValueError("it has no rows")
        if not all(row.question or row.context for row in rows):
            raise ValueError("it has a row with neither a question nor a context")
    return rows
