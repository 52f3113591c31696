"""Recompute stored outputs with the slow reference: `python -m tests.support.replay_reference ROWS CELL...`.

ROWS is the number of samples to check in each run directory CELL. The runs must be in float32, with a
tokenizer that adds no BOS token. For a multiple-choice sample, only the first choice is checked.
"""

import sys
from functools import lru_cache
from itertools import islice
from math import isclose
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cale_bench import load_cell
from cale_bench.store.run import Run
from tests.support.builders import build_component
from tests.support.reference import ReferenceModel


@lru_cache(maxsize=2)
def load_model_and_tokenizer(path):
    hf_model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    return hf_model, AutoTokenizer.from_pretrained(path)


def create_amateur_reference(decoder):
    """Return the reference for the amateur of `decoder`, or None if it has none."""
    amateur_name = getattr(decoder, "amateur", None)
    if not amateur_name:
        return None
    hf_model, _ = load_model_and_tokenizer(build_component("model", amateur_name).path)
    return ReferenceModel(hf_model)


def compare_stored_outputs(run_directory, row_count):
    """Yield whether each of the first `row_count` samples matches the reference."""
    run = Run.from_directory(run_directory)
    cell = load_cell(run_directory)
    hf_model, tokenizer = load_model_and_tokenizer(run.record.config.model.path)

    def encode_text(text):
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    for sample in islice(run.read_samples(), row_count):
        prompt = encode_text(sample["prompt"])
        no_context = encode_text(sample.get("prompt_no_context", ""))
        # A new reference for each sample, because it caches the hidden states of every forward pass.
        reference = ReferenceModel(hf_model, create_amateur_reference(cell.decoder))
        if "logprobs" in sample:
            continuation = encode_text(sample["prompt"] + sample["continuations"][0])[len(prompt) :]
            expected = reference.score_continuation(
                prompt, no_context, cell.method, cell.decoder, continuation
            )
            yield isclose(expected, sample["logprobs"][0], rel_tol=1e-6, abs_tol=5e-3)
        else:
            tokens = list(sample["tokens"])
            if sample["stop"] == "eos":
                tokens.append(tokenizer.eos_token_id)
            yield tokens == reference.generate_tokens(
                prompt, no_context, cell.method, cell.decoder, len(tokens)
            )


def main(row_count, *run_directories):
    """Return the exit status: 1 if any output differs from the reference."""
    exit_status = 0
    for run_directory in run_directories:
        matches = list(compare_stored_outputs(Path(run_directory), int(row_count)))
        print(f"{run_directory}: {sum(matches)} of {len(matches)} outputs match the reference", flush=True)
        if not all(matches):
            exit_status = 1
    return exit_status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
