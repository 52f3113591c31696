"""Writes a checkpoint with random weights, and datasets with realistic lengths, without network access."""

import json
import random
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer, processors
from transformers import PreTrainedTokenizerFast

from cale_bench.tasks.cale.demo import Demo
from speed.random_models import ConfigValues, create_random_hf_model
from speed.support_modules import import_support_module
from speed.synthetic_requests import NQ_SWAP_ANSWER_LENGTHS, NQ_SWAP_PROMPT_LENGTHS, RequestGenerator

BOS = "<s>"
EOS = "</s>"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
# NQ-Swap's prompt template. The tokenizer is trained on it, so that each of its words is one token.
TEMPLATE_TEXT = (
    "Given the following information:\nAnswer the following question based on the given information "
    "with one or few words:\nAnswer:"
)
NQ_SWAP_ROW_COUNT = 4746
QUESTION_LENGTH = 10
SPACE_PREFIX = "\u0120"  # a leading space in a byte-level vocabulary


def train_tokenizer() -> ByteLevelBPETokenizer:
    """Return a byte-level BPE tokenizer in which each word of the demo's rows is one token."""
    tokenizer = ByteLevelBPETokenizer()
    texts = [TEMPLATE_TEXT, *(row.context for row in Demo().load_splits(None).test)]
    tokenizer.train_from_iterator(texts, min_frequency=1, special_tokens=[BOS, EOS], show_progress=False)
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    return tokenizer


def save_checkpoint(
    config: ConfigValues, tokenizer: ByteLevelBPETokenizer, device: str, dtype: torch.dtype, directory: Path
) -> None:
    """Save a random model with `tokenizer`, padded to `vocab_size` so that every token decodes to text."""
    tokenizer_json = json.loads(tokenizer.to_str())
    vocabulary = tokenizer_json["model"]["vocab"]
    for token_id in range(len(vocabulary), config["vocab_size"]):
        vocabulary[f"{SPACE_PREFIX}unused_{token_id}"] = token_id
    directory.mkdir()
    tokenizer_path = directory / "tokenizer.json"
    tokenizer_path.write_text(json.dumps(tokenizer_json))
    PreTrainedTokenizerFast(
        tokenizer_file=str(tokenizer_path), bos_token=BOS, eos_token=EOS, chat_template=CHAT_TEMPLATE
    ).save_pretrained(directory)
    token_config = {"vocab_size": len(vocabulary), "bos_token_id": 0, "eos_token_id": 1}
    hf_model = create_random_hf_model(config | token_config, device, dtype)
    hf_model.save_pretrained(directory, max_shard_size="5GB")


def write_datasets(tokenizer: ByteLevelBPETokenizer, directory: Path) -> None:
    """Write a `data_dir` with the tests' toy datasets, and an NQ-Swap of the real row count and lengths."""
    toy_data = import_support_module("toy_data")
    toy_data.write_toy_data(directory)
    # The task drops contexts over 2,000 characters, so use only words as short as real tokens.
    tokens = sorted(
        token for token in tokenizer.get_vocab() if token.startswith(SPACE_PREFIX) and len(token) <= 5
    )
    words = [token[1:] for token in tokens if token[1:].isascii() and token[1:].isalpha()]
    words = [word for word in words if len(tokenizer.encode(f" {word}", add_special_tokens=False)) == 1]
    rng = random.Random(0)
    length_generator = RequestGenerator(len(words))

    def sample_text(token_count: int) -> str:
        return " ".join(rng.choices(words, k=token_count))

    prompt_lengths = length_generator.sample_lengths(NQ_SWAP_PROMPT_LENGTHS, NQ_SWAP_ROW_COUNT)
    answer_lengths = length_generator.sample_lengths(NQ_SWAP_ANSWER_LENGTHS, NQ_SWAP_ROW_COUNT)
    template_length = len(tokenizer.encode(TEMPLATE_TEXT)) + QUESTION_LENGTH
    records = [
        {
            "question": sample_text(QUESTION_LENGTH),
            "sub_context": sample_text(prompt_length - template_length),
            "sub_answer": [sample_text(answer_length)],
            "org_answer": [sample_text(answer_length)],
        }
        for prompt_length, answer_length in zip(prompt_lengths, answer_lengths, strict=True)
    ]
    toy_data.write_records(directory / "nq_swap" / "dev.parquet", records)
