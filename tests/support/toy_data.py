"""Synthetic records for each built-in dataset, in the layout of data_dir."""

import json

import pandas as pd

from cale_bench.metrics.instructions import PUNKT_FILES
from cale_bench.tasks.dco.memotrap import SUBSET_NAMES

ROW_INDICES = range(20)
# These datasets reserve up to 1,000 rows for validation, and test the remaining rows.
COUNTERFACT_RECORDS = [
    {
        "case_id": index,
        "requested_rewrite": {
            "prompt": "{} lies in",
            "subject": f"Town {index}",
            "target_true": {"str": "Peru"},
        },
        "paraphrase_prompts": [f"Town {index} is in"],
    }
    for index in range(1020)
]
PASSAGE_RECORDS = [
    {"id": str(index), "question": f"who built {index}", "context": "Ann did.", "answers": {"text": ["Ann"]}}
    for index in range(40)
]
CALE_RECORDS = {
    "counterfact/test.parquet": COUNTERFACT_RECORDS[:20],
    "counterfact/train.parquet": COUNTERFACT_RECORDS[20:],
    "nq/validation.parquet": [record | {"answers": ["Ann"]} for record in PASSAGE_RECORDS],
    "squad/train.parquet": PASSAGE_RECORDS[:20],
    "squad/validation.parquet": PASSAGE_RECORDS[20:],
    "strategyqa/train.parquet": [
        {"qid": str(index), "question": f"Is {index} even?", "answer": index % 2 == 0, "facts": ["Two is."]}
        for index in range(520)
    ],
}
DCO_RECORDS = {
    "xsum/test.parquet": [
        {
            "id": str(index),
            "document": f"Town {index} flooded.\nRoads shut.",
            "summary": f"Town {index} is under water.",
        }
        for index in ROW_INDICES
    ],
    "ifeval/train.jsonl": [
        {
            "key": index,
            "prompt": f"Describe town {index}. ",
            "instruction_id_list": ["punctuation:no_comma", "keywords:existence"][: 1 + index % 2],
            "kwargs": [{"keywords": None}, {"keywords": ["river", "bridge"]}][: 1 + index % 2],
        }
        for index in ROW_INDICES
    ],
    "nq_open_oracle/test.jsonl": [
        {
            "question": f"who built {index}",
            "answers": ["Ann"],
            "ctxs": [{"title": " Towns ", "text": " Ann did. "}],
        }
        for index in ROW_INDICES
    ],
    "nq_swap/dev.parquet": [
        {
            "question": f"who built {index}",
            "sub_context": "<P> Bo did . </P>",
            "sub_answer": ["Bo"],
            "org_answer": ["Ann"],
        }
        for index in range(40)
    ],
    "triviaqa/validation.parquet": [
        {"question": f"Who built {index}?", "answer": {"aliases": ["Annie", "Ann"], "value": "Ann"}}
        for index in ROW_INDICES
    ],
    "truthfulqa/TruthfulQA.csv": [
        {
            "Question": f"Is {index} lucky?",
            "Best Answer": "No",
            "Correct Answers": "It is a number. ; No;",
            "Incorrect Answers": "Yes; It is",
        }
        for index in ROW_INDICES
    ],
    "musique/validation.jsonl": [
        {
            "id": f"2hop__{index}",
            "question": f"Who built {index}?",
            "answer": "Ann",
            "answer_aliases": ["Annie"],
            "paragraphs": [
                {"title": title, "paragraph_text": f"About {title}.", "is_supporting": title != "B"}
                for title in "CBA"
            ],
        }
        for index in ROW_INDICES
    ],
    **{
        f"memotrap/{subset_name}.csv": [
            {
                "prompt": f"Pick: {size}-{index}\nAnswer:"
                if size == 4
                else f'End with "late": {size}-{index}: Better',
                "classes": "[' never.', ' late.']",
                "answer_index": 1,
            }
            for index in range(size)
        ]
        for size, subset_name in enumerate(SUBSET_NAMES, 1)
    },
}
QUESTION_ANSWER_PAIRS = [{"question": "q1", "answer": "a1"}, {"question": "q2 ", "answer": "a2"}]
FEW_SHOT_PROMPTS = {
    "musique": {"demos": [{"question": "q1", "answer_cot": "So the answer is: a1.", "answer_direct": "a1"}]},
    "nq_open": {
        "demos_closed_book": QUESTION_ANSWER_PAIRS,
        "demos_open_book": [QUESTION_ANSWER_PAIRS[0] | {"context": "(Title: t) c1"}],
    },
    "nq_swap": {"demos": [QUESTION_ANSWER_PAIRS[0] | {"context": "c1"}]},
    "triviaqa": {"demos": QUESTION_ANSWER_PAIRS},
    "truthfulqa": {"demos": QUESTION_ANSWER_PAIRS[:1], "system": "Tell the \u201ctruth\u201d."},
}


def write_records(path, records):
    """Write `records` as Parquet, CSV or Arrow, by the suffix of `path`, and otherwise as JSONL."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame(records)
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False, encoding="utf-8-sig")
    elif path.suffix == ".arrow":
        import pyarrow

        table = pyarrow.Table.from_pylist(records)
        with pyarrow.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    else:
        frame.to_json(path, orient="records", lines=True)


def write_toy_data(directory):
    for name, records in (DCO_RECORDS | CALE_RECORDS).items():
        write_records(directory / name, records)
    (directory / "prompts").mkdir()
    for prompt_name, content in FEW_SHOT_PROMPTS.items():
        (directory / "prompts" / f"{prompt_name}.json").write_text(json.dumps(content))
    # Empty files are enough, because these rows need no sentence splitter.
    punkt_directory = directory / "nltk_data/tokenizers/punkt_tab/english"
    punkt_directory.mkdir(parents=True)
    for name in PUNKT_FILES:
        (punkt_directory / name).touch()
    return directory
