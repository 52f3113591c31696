"""Load-time checks that a tokenizer preserves text and matches the model's embeddings."""

import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

from cale_bench.core.conversation import Conversation
from cale_bench.engine.checkpoint import Checkpoint
from cale_bench.engine.tokenization.tokenizer import Tokenizer
from cale_bench.models.tokenizer_class import is_byte_level_file
from cale_bench.utils.errors import BenchError

WORDS_ONLY_TEXT = "The answer is in the text"
ASCII_TEXT = "Question: who wrote it in 1987?\nAnswer: no one."
NON_ASCII_TEXT = "café 苏州"
# The limits on embedding rows that no token uses. Qwen2.5-7B has 399, and DeepSeek-LLM has 2.4%.
MAX_PADDING_ROWS = 1024
MAX_PADDING_FRACTION = 0.1


def create_missing_tokenizer_error(checkpoint: Checkpoint, token_count: int) -> BenchError:
    return BenchError(
        f"{checkpoint.name} has no tokenizer: {token_count} tokens were loaded for a model with "
        f"vocab_size={checkpoint.vocabulary_size}. "
        "Save the tokenizer in the model's directory with save_pretrained."
    )


def check_round_trip(checkpoint: Checkpoint, hf_tokenizer: Any) -> None:
    """Raise BenchError unless decode(encode(text)) is text, up to case, normalisation and spacing."""
    if len(hf_tokenizer) <= len(hf_tokenizer.added_tokens_decoder):  # the class's default, with no files
        raise create_missing_tokenizer_error(checkpoint, len(hf_tokenizer))
    for text in (WORDS_ONLY_TEXT, ASCII_TEXT, NON_ASCII_TEXT):
        token_ids = hf_tokenizer.encode(text, add_special_tokens=False)
        decoded = hf_tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        if not _is_preserved(text, decoded):
            raise BenchError(
                f"the tokenizer of {checkpoint.name} fails the encode-decode check: "
                f"{type(hf_tokenizer).__name__} turns {text!r} into {decoded!r}. Correct tokenizer_class in "
                "tokenizer_config.json, upgrade transformers, or save the model's original tokenizer."
            )


def _is_preserved(text: str, decoded: str) -> bool:
    expected_words = _split_normalized_words(text)
    actual_words = _split_normalized_words(decoded)
    if text == WORDS_ONLY_TEXT:
        return actual_words == expected_words
    # Spaces are ignored, because WordPiece inserts them around punctuation.
    expected = "".join(expected_words)
    actual = "".join(actual_words)
    if text.isascii():
        return actual == expected
    # A vocabulary may lack these characters, but decoding must not produce others, such as "<0xE8>".
    return set(actual) <= {*expected, "\N{REPLACEMENT CHARACTER}"}


def _split_normalized_words(text: str) -> list[str]:
    """Return the words of `text`, case-folded and without accents."""
    characters = unicodedata.normalize("NFKD", text).casefold()
    return "".join(character for character in characters if not unicodedata.combining(character)).split()


def check_tokenizer_class(checkpoint: Checkpoint, hf_tokenizer: Any, directory: Path) -> None:
    """Raise BenchError if a byte-level class loaded a SentencePiece vocabulary.

    That combination produces wrong ids, but can pass `check_round_trip`.
    """
    path = directory / "tokenizer.json"
    if not hf_tokenizer.is_fast or not path.is_file():
        return
    if "ByteLevel" in repr(hf_tokenizer.backend_tokenizer.pre_tokenizer) and not is_byte_level_file(path):
        raise BenchError(
            f"the tokenizer of {checkpoint.name} loads as {type(hf_tokenizer).__name__}, which is "
            "byte-level, but its tokenizer.json is not. Correct tokenizer_class in tokenizer_config.json, "
            "or save the model's original tokenizer."
        )


def check_embedding_padding(checkpoint: Checkpoint, hf_tokenizer: Any) -> None:
    """Raise BenchError if the tokenizer is so much smaller than vocab_size that it is another model's."""
    token_count = len(hf_tokenizer)
    max_padded_size = max(
        token_count + MAX_PADDING_ROWS,
        token_count * (1 + MAX_PADDING_FRACTION),
        1 << (token_count - 1).bit_length(),  # the next power of two
    )
    if checkpoint.vocabulary_size > max_padded_size:
        raise BenchError(
            f"{_describe_sizes(checkpoint, token_count)}, which is more than padding explains. "
            "Use the model's original tokenizer, or save the model after resize_token_embeddings."
        )


def _describe_sizes(checkpoint: Checkpoint, token_count: int) -> str:
    return (
        f"the tokenizer of {checkpoint.name} has {token_count} tokens, "
        f"but the model has vocab_size={checkpoint.vocabulary_size}"
    )


def check_token_ids(checkpoint: Checkpoint, hf_tokenizer: Any) -> None:
    """Raise BenchError if the tokenizer can put an id with no embedding into a prompt."""
    vocabulary: dict[str, int] = hf_tokenizer.get_vocab()
    token_count = max(vocabulary.values()) + 1
    if token_count <= checkpoint.vocabulary_size:
        return
    token_id = _find_id_without_embedding(checkpoint, hf_tokenizer, vocabulary)
    if token_id is not None:
        token = hf_tokenizer.convert_ids_to_tokens(token_id)
        raise BenchError(
            f"{_describe_sizes(checkpoint, token_count)}, so {token!r} (id {token_id}) in a prompt has no "
            "embedding. Use the model's original tokenizer, or save the complete model after "
            "resize_token_embeddings."
        )


def _find_id_without_embedding(
    checkpoint: Checkpoint, hf_tokenizer: Any, vocabulary: dict[str, int]
) -> int | None:
    """Return the lowest id that a prompt can contain and that has no embedding, or None.

    Text that spells a special token is encoded as ordinary text, so a special token reaches the model
    only as BOS, as EOS (for an empty prompt) or from the chat template.
    """
    special_ids = {token_id for token_id, token in hf_tokenizer.added_tokens_decoder.items() if token.special}
    reachable_ids = set(vocabulary.values()) - special_ids
    tokenizer = Tokenizer(hf_tokenizer, checkpoint.chat, model_eos_ids=None)
    reachable_ids.update(token_id for token_id in tokenizer.encode_plain("") if token_id is not None)
    for prompt in (Conversation("a"), Conversation("a", "b"), Conversation("a", demos=(("c", "d"),))):
        for reply in (None, "e"):
            with suppress(BenchError):  # a template that rejects a prompt is reported if a task uses one
                reachable_ids.update(tokenizer.encode(prompt, reply))
    return min(
        (token_id for token_id in reachable_ids if token_id >= checkpoint.vocabulary_size), default=None
    )
