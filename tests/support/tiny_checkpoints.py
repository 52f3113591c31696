"""Saves and loads tiny checkpoints with random weights."""

import json
import shutil

from tokenizers import ByteLevelBPETokenizer, processors
from transformers import PreTrainedTokenizerFast

from cale_bench.engine.checkpoint import inspect_checkpoint
from cale_bench.engine.loading.loader import load_model
from cale_bench.models.settings import ModelSettings
from cale_bench.utils.errors import BenchError
from tests.support.builders import build_component, create_tiny_hf_model

TOKENIZER_VOCABULARY_SIZE = 600
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def save_base_checkpoint(directory):
    """Save a tiny Llama 3 model and a byte-level BPE tokenizer that adds BOS. Return `directory`."""
    rows = build_component("dataset", "demo").load_splits(None).test
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(
        [f"{row.context} {row.question}" for row in rows],
        vocab_size=TOKENIZER_VOCABULARY_SIZE,
        special_tokens=["<unk>", "<s>", "</s>", "<|end|>"],
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.save(str(directory / "tokenizer.json"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(directory / "tokenizer.json"), bos_token="<s>", eos_token="</s>"
    )
    tokenizer.save_pretrained(directory)
    create_tiny_hf_model("llama3", vocab_size=len(tokenizer)).save_pretrained(directory)
    return directory


def save_chat_checkpoint(base_directory, directory):
    """Save the base checkpoint with a chat template and enough positions for few-shot prompts."""
    shutil.copytree(base_directory, directory)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(directory, chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(directory)
    hf_model = create_tiny_hf_model("llama3", vocab_size=len(tokenizer), max_position_embeddings=2048)
    hf_model.save_pretrained(directory)
    return directory


def save_checkpoint_with_tokenizer(hf_model, base_directory, directory):
    """Save `hf_model` with the tokenizer of the checkpoint in `base_directory`. Return `directory`."""
    shutil.copytree(base_directory, directory)
    hf_model.save_pretrained(directory)
    return directory


def update_json_file(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_checkpoint_directory(directory, **settings):
    """Return the model and the tokenizer, loaded on the CPU in float32."""
    model_settings = ModelSettings(path=str(directory), dtype="float32", **settings)
    return load_model(inspect_checkpoint("tiny", model_settings, "cpu"), "cpu")


def read_load_error(directory):
    """Assert that loading the checkpoint raises a one-line BenchError, and return its message."""
    try:
        load_checkpoint_directory(directory)
    except BenchError as error:  # not pytest.raises: smoke.py imports this module without pytest
        assert "\n" not in str(error)
        return str(error)
    raise AssertionError(f"{directory} loaded without an error")
