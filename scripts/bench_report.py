"""Times `cale-bench report` on a synthetic store: python scripts/bench_report.py [FORMAT ...]"""

import random
import resource
import subprocess
import sys
import tempfile
import time
from itertools import accumulate, product
from pathlib import Path
from string import ascii_lowercase

from cale_bench.store.run import BASELINE_CELL_NAME, FORMAT_VERSION, Run
from cale_bench.store.schema import RunRecord, Sample
from cale_bench.utils.hashing import compute_digest

FORMATS = ("md", "csv", "latex", "html")
DATASET_COUNT = 10
ROW_COUNT = 2000
CELLS = list(product(("none", "cale_a", "cale_r", "dco", "ircan"), ("greedy", "cad")))
REPEATED_QUESTION_FRACTION = 0.1  # of rows that have the same question as the previous row
CHANGED_OUTPUT_FRACTION = 0.2  # of a cell's samples whose output differs from the dataset's base sample
TRUNCATED_FRACTION = 0.01  # of a cell's samples whose prompt is truncated at a random offset


class SampleGenerator:
    """Generates samples from random words with Zipf frequencies, which compress about as well as English."""

    def __init__(self) -> None:
        self.rng = random.Random(0)
        self.words = []
        for rank in range(20_000):
            length = min(rank.bit_length() // 2 + self.rng.randint(1, 4), 10)
            self.words.append("".join(self.rng.choices(ascii_lowercase, k=length)))
        self.cumulative_weights = list(accumulate(1 / rank for rank in range(1, len(self.words) + 1)))

    def generate_text(self, word_count: int) -> str:
        return " ".join(self.rng.choices(self.words, cum_weights=self.cumulative_weights, k=word_count))

    def generate_base_samples(self, dataset: str) -> list[Sample]:
        """Return one sample per row of `dataset`, from which `derive_cell_sample` makes each cell's."""
        samples = []
        question = self.generate_text(9)
        for index in range(ROW_COUNT):
            if self.rng.random() > REPEATED_QUESTION_FRACTION:
                question = self.generate_text(9)
            context = self.generate_text(330)[: self.rng.randint(1000, 1900)]
            answer = self.generate_text(2)
            input_fields: Sample = {
                "id": f"{dataset}-{index}",
                "group": compute_digest(question),
                "key": f"{compute_digest(dataset)}/{compute_digest(dataset, index)}",
                "prompt": f"Context: {context}\nQuestion: {question}?\nAnswer:",
                "answers": [answer],
                "truncated": False,
            }
            samples.append(input_fields | self.generate_output_fields(answer))
        return samples

    def generate_output_fields(self, answer: str) -> Sample:
        is_correct = self.rng.random() < 0.5
        prediction = answer if is_correct else self.generate_text(6)
        return {
            "tokens": self.rng.choices(range(50_000), k=8),
            "output": f" {prediction}\n",
            "prediction": prediction,
            "stop": self.rng.choice(("text", "eos", "length")),
            "scores": {"em": float(is_correct), "f1": 1.0 if is_correct else self.rng.random()},
        }

    def derive_cell_sample(self, base_sample: Sample, decoder: str) -> Sample:
        sample = base_sample.copy()
        if self.rng.random() < CHANGED_OUTPUT_FRACTION:
            sample |= self.generate_output_fields(base_sample["answers"][0])
        if self.rng.random() < TRUNCATED_FRACTION:
            sample["prompt"] = base_sample["prompt"][self.rng.randint(1, 200) :]
            sample["truncated"] = True
        if decoder == "cad":
            sample["prompt_no_context"] = base_sample["prompt"].partition("\n")[2]
        return sample


def create_run(store_directory: Path, dataset: str, method: str, decoder: str) -> Run:
    names = {"model": "synthetic", "dataset": dataset, "method": method, "decoder": decoder}
    config = {
        "model": {
            "path": "synthetic",
            "revision": "main",
            "dtype": "float32",
            "chat": False,
            "amateur": None,
        },
        "dataset": {"subset": "total", "prompt": "default"},
        "method": {},
        "decoder": {},
        "out": str(store_directory),
        "data_dir": None,
        "limit": None,
        "validation": None,
        "seed": 0,
        "split": "test",
        "against": BASELINE_CELL_NAME,
        "device": "cpu",
        "batch_tokens": None,
        "kv_gb": None,
    }
    record = names | {
        "format": FORMAT_VERSION,
        "id": compute_digest(names),
        "complete": False,
        "n": ROW_COUNT,
        "metrics": {},
        "metric_names": ["em", "f1"],
        "config": config,
        "changed": {},
        "fit": {},
        "timings": {},
        "selection": None,
        "as_published": False,
        "notes": ["These rows are synthetic."],
        "comparison": compute_digest(dataset),
        "variants": [],
        "versions": dict.fromkeys(("cale-bench", "torch", "transformers"), "0"),
        "created": "2000-01-01T00:00:00+00:00",
    }
    return Run(store_directory / dataset / f"{method}+{decoder}", RunRecord.from_json(record))


def write_store(store_directory: Path) -> None:
    generator = SampleGenerator()
    for index in range(DATASET_COUNT):
        dataset = f"dataset{index}"
        base_samples = generator.generate_base_samples(dataset)
        for method, decoder in CELLS:
            samples = [generator.derive_cell_sample(base_sample, decoder) for base_sample in base_samples]
            create_run(store_directory, dataset, method, decoder).save_as_complete(samples)


def get_directory_megabytes(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e6


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_report(store_directory: Path, report_format: str) -> bool:
    """Print the time and output size of one report, and return whether it succeeded.

    The command runs in an empty directory, so the size includes both its stdout and the files that it writes.
    """
    command = [sys.executable, "-m", "cale_bench", "report", str(store_directory), f"format={report_format}"]
    with tempfile.TemporaryDirectory() as output_directory:
        with Path(output_directory, "stdout").open("wb") as stdout_file:
            start_time = time.perf_counter()
            start_cpu_seconds = get_child_cpu_seconds()
            exit_status = subprocess.run(command, cwd=output_directory, stdout=stdout_file).returncode
            wall_seconds = time.perf_counter() - start_time
            cpu_seconds = get_child_cpu_seconds() - start_cpu_seconds
        megabytes = get_directory_megabytes(Path(output_directory))
    if exit_status:
        summary = f"failed with status {exit_status}"
    else:
        summary = f"{wall_seconds:5.1f} s wall {cpu_seconds:5.1f} s CPU {megabytes:7.2f} MB"
    print(f"{report_format:<6} {summary}", flush=True)
    return exit_status == 0


def main(formats: list[str]) -> int:
    with tempfile.TemporaryDirectory() as directory_name:
        store_directory = Path(directory_name)
        write_store(store_directory)
        megabytes = get_directory_megabytes(store_directory)
        print(f"{DATASET_COUNT * len(CELLS)} cells of {ROW_COUNT:,} rows, {megabytes:.0f} MB", flush=True)
        succeeded = [time_report(store_directory, report_format) for report_format in formats or FORMATS]
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
