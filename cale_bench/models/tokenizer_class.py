"""Detects a tokenizer_class that contradicts tokenizer.json. Imports neither torch nor transformers."""

import re
from pathlib import Path

from cale_bench.models.files import ModelFiles
from cale_bench.utils.files import read_optional_json

# These classes replace the pre-tokenizer and the decoder of tokenizer.json with SentencePiece's.
SENTENCEPIECE_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")
# For these, AutoTokenizer ignores a tokenizer_class that names one of SENTENCEPIECE_CLASSES.
MODEL_TYPES_WITH_FIXED_CLASS = ("mistral", "olmo2", "phi3", "qwen2")


def has_mislabelled_tokenizer(model_files: ModelFiles) -> bool:
    """Return whether tokenizer_class names a SentencePiece class for a byte-level tokenizer.json.

    transformers 5.21 and earlier then drop whitespace when encoding and leave "Ġ" in decoded text, so
    rows that those versions produced for this checkpoint must not be reused.
    """
    files = model_files.tokenizer_files
    config = read_optional_json(files.find_file("config.json"))
    tokenizer_config = read_optional_json(files.find_file("tokenizer_config.json"))
    class_name = str(tokenizer_config.get("tokenizer_class") or config.get("tokenizer_class"))
    if class_name.removesuffix("Fast") not in SENTENCEPIECE_CLASSES:
        return False
    if config.get("model_type") in MODEL_TYPES_WITH_FIXED_CLASS:
        return False
    path = files.find_file("tokenizer.json")
    return path is not None and is_byte_level_file(path)


def is_byte_level_file(path: Path) -> bool:
    """Return whether a tokenizer.json has a ByteLevel component, without parsing its vocabulary."""
    return re.search(rb'"type"\s*:\s*"ByteLevel"', path.read_bytes()) is not None
