"""A greedy decoder that injects one fault into its process partway through a shard, and readers of stores."""

import json
from pathlib import Path

FAULTY_DECODER_PATH = Path("plugins/faulty_decoder.py")
FAULTY_DECODER_SOURCE = """
import os, signal, sys, time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from cale_bench import Decoder

STEPS = count()


@dataclass(frozen=True, kw_only=True)
class FaultyDecoder(Decoder):
    def scores(self, log_p):
        # Frame 1 is generation_scores. Calls from the check that precedes a run are not counted.
        is_engine_call = sys._getframe(2).f_globals["__name__"] == "cale_bench.engine.sampler"
        if is_engine_call and next(STEPS) == 12:
            with suppress(FileNotFoundError):  # the rename succeeds in only one process
                exec(Path("pending_fault").rename("injected_fault").read_text())
        return log_p
"""
# The small KV cache admits one row at a time, so only some rows are finished when the fault occurs.
FAULTY_DECODER_ARGUMENTS = "--config-dir", "plugins", "decoder=faulty", "limit=30", "kv_gb=0.00001"
EXPECTED_OUTPUT_COUNT = 60  # including those of the baseline
KILL_STATEMENT = "os.kill(os.getpid(), signal.SIGKILL)"


def install_faulty_decoder(fault_source=None):
    """Write the decoder to the working directory. The next run executes `fault_source` once, if it is set."""
    Path("plugins/decoder").mkdir(parents=True, exist_ok=True)
    FAULTY_DECODER_PATH.write_text(FAULTY_DECODER_SOURCE)
    Path("plugins/decoder/faulty.yaml").write_text("_target_: faulty_decoder.FaultyDecoder\n")
    if fault_source:
        Path("pending_fault").write_text(fault_source)


def read_sample_files(output_directory):
    """Return the text of each samples.jsonl by its relative path."""
    return {
        str(path.relative_to(output_directory)): path.read_text()
        for path in Path(output_directory).rglob("samples.jsonl")
    }


def count_samples(output_directory):
    return sum(text.count("\n") for text in read_sample_files(output_directory).values())


def read_normalized_records(output_directory):
    """Return each run.json by its directory's name, without `out`, `workers`, timestamps and timings."""
    records = {}
    for path in Path(output_directory).rglob("run.json"):
        record = json.loads(path.read_text())
        config = record["config"] | {"out": None, "workers": None}
        records[path.parent.name] = record | {"config": config, "created": None, "timings": None}
    return records
