"""Converts between prompts and token ids, and handles BOS, the chat template and the EOS tokens."""

import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from datetime import date
from functools import cache, cached_property, lru_cache
from itertools import chain
from typing import Any

from jinja2 import TemplateError
from transformers import AddedToken

from cale_bench.core.conversation import Conversation, append_reply
from cale_bench.core.reasoning import OPENING_TAG, ends_with_closed_block, get_reasoning_suffix
from cale_bench.engine.jobs import Tokens
from cale_bench.utils.errors import BenchError, summarize_error

# A template that calls strftime_now would produce different prompts every day. This macro shadows that
# function and returns Llama 3.1's default date.
FIXED_DATE_MACRO = (
    "{%- macro strftime_now(format) -%}{{- format | replace('%-m', '7') | replace('%-', '%')"
    + "".join(f" | replace('%{code}', '{date(2024, 7, 26):%{code}}')" for code in "YymdejbBaAHIMSpFDT")
    + " -}}{%- endmacro %}{{ '' }}"  # the empty output keeps a leading newline from being trimmed
)
MARKER = "\ufdd0"  # a Unicode noncharacter, so real text does not contain it
ADDED_TOKEN_ATTRIBUTES = ("lstrip", "rstrip", "single_word", "normalized")  # they control how a token matches
# Matches a regular expression that ends with a newline and has no alternation, group or lookahead.
NEWLINE_TERMINATED_PATTERN = re.compile(r"[^|(]*(\n|(?<!\\)\\n)")
TEXT_CACHE_SIZE = 256  # the capacity of the LRU caches for rendered prompts and for encoded turns
MAX_CACHED_TURN_LENGTH = 4096  # in characters
Messages = list[dict[str, str]]


class Tokenizer:
    """Wraps a transformers tokenizer. Prompts use its chat template if `chat`, and plain text otherwise.

    Special tokens come only from BOS, the chat template, and the one that stands for an empty prompt.
    A special token's text in a message is encoded as ordinary text.
    `model_eos_ids` are the EOS ids in the model's configs.
    """

    def __init__(self, hf_tokenizer: Any, chat: bool, model_eos_ids: int | list[int] | None) -> None:
        self.hf_tokenizer = hf_tokenizer
        self.chat = chat
        self._model_eos_ids = model_eos_ids
        self._special_token_ids = {
            token.content: token_id
            for token_id, token in hf_tokenizer.added_tokens_decoder.items()
            if token.special
        }
        longest_first = sorted(self._special_token_ids, key=len, reverse=True)
        # Without special tokens the pattern is MARKER, because an empty pattern would match everywhere.
        self._special_token_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or MARKER})")
        self._render_prompt_cached = lru_cache(TEXT_CACHE_SIZE)(self._render_prompt)
        self._encode_turn_cached = lru_cache(TEXT_CACHE_SIZE)(self._encode_turn)
        bos_id = hf_tokenizer.bos_token_id
        self._bos_prefix: Tokens = (bos_id,) if hf_tokenizer.encode("a")[0] == bos_id else ()
        config_eos_ids = model_eos_ids if isinstance(model_eos_ids, list) else [model_eos_ids]
        eos_ids = {hf_tokenizer.eos_token_id, *config_eos_ids} | self._find_end_of_turn_ids()
        self.eos_ids: frozenset[int] = frozenset(eos_ids - {None})

    def with_chat(self, chat: bool) -> "Tokenizer":
        """Return a tokenizer with the same vocabulary and the given `chat` setting."""
        return self if chat == self.chat else Tokenizer(self.hf_tokenizer, chat, self._model_eos_ids)

    def render_prompt(self, prompt: Conversation, reply: str | None = None) -> str:
        """Return the exact text of the model's input: `prompt`, followed by `reply` if there is one."""
        return self._render_prompt_cached(prompt, reply)

    def _render_prompt(self, prompt: Conversation, reply: str | None) -> str:
        if self.chat:
            return self._render_messages(self._build_messages(prompt, reply))
        if prompt.demos and prompt.user.endswith(" ") and self.trims_turns:
            demos = tuple((user_turn.rstrip(" "), answer) for user_turn, answer in prompt.demos)
            prompt = replace(prompt, user=prompt.user.rstrip(" "), demos=demos)
        return prompt.to_plain_text() if reply is None else append_reply(prompt.to_plain_text(), reply)

    @cached_property
    def trims_turns(self) -> bool:
        """Whether the trailing space of each user turn is removed from a plain few-shot prompt.

        Gemma's and Pythia's tokenizers need this. In a demonstration they merge that space with the answer's
        leading space, so only the last turn would end with a separate space token.
        """
        turn_ids = self._encode_text("Answer: ")
        return self._encode_text(append_reply("Answer: ", "the"))[: len(turn_ids)] != turn_ids

    @cached_property
    def reasoning_suffix(self) -> str:
        """The text that is appended to a generation prompt if the template cannot disable reasoning."""
        messages = [{"role": "user", "content": "a"}]
        generation_prompt = self._apply_template(messages)
        reply_header = self._render_reply_header(messages)
        return get_reasoning_suffix(self.hf_tokenizer.get_chat_template(), generation_prompt, reply_header)

    @cached_property
    def _has_reasoning_block(self) -> bool:
        """Whether a generation prompt ends with a closed reasoning block."""
        return ends_with_closed_block(self._render_messages([{"role": "user", "content": "a"}]))

    def encode(self, prompt: Conversation, reply: str | None = None) -> Tokens:
        """Return the token ids of `render_prompt(prompt, reply)`."""
        if not self.chat:
            return self.encode_plain(self.render_prompt(prompt, reply))
        messages = self._build_messages(prompt, reply)
        if any(self._special_token_pattern.search(message["content"]) for message in messages):
            return self._encode_marked_text(self._render_marked_text(prompt, reply))
        return self._encode_chat_text(self.render_prompt(prompt, reply))

    def encode_plain(self, text: str) -> Tokens:
        """Return the token ids of `text`, after BOS if the tokenizer adds one.

        The model needs at least one token, so an empty result becomes EOS: the end of a previous document.
        """
        tokens = self._bos_prefix + self._encode_text(text)
        return tokens or (self.hf_tokenizer.eos_token_id,)

    def encode_continuations(self, user_turn: str, replies: tuple[str, ...]) -> list[tuple[str, Tokens]]:
        """Return the text and the token ids that each of `replies` appends to the prompt for `user_turn`.

        In chat mode, they include the template's end of turn.
        """
        prompt = Conversation(user_turn)
        prompt_text = self.render_prompt(prompt)
        prompt_tokens = self.encode(prompt)
        continuations = []
        for reply in replies:
            full_text = self.render_prompt(prompt, reply)
            full_tokens = self.encode(prompt, reply)
            if not full_text.startswith(prompt_text) or full_tokens == prompt_tokens:
                raise BenchError(
                    f"the choice {reply!r} cannot be scored: the prompt with this choice is not an "
                    "extension of the prompt without it. Use model.chat=false."
                )
            text = full_text.removeprefix(prompt_text)
            if full_tokens[: len(prompt_tokens)] == prompt_tokens:
                tokens = full_tokens[len(prompt_tokens) :]
            elif self.chat:  # a token spans the boundary, so the continuation is encoded separately
                marked_text = self._render_marked_text(prompt, reply)
                marked_prompt_text = self._render_marked_text(prompt, None)
                tokens = self._encode_marked_text(marked_text.removeprefix(marked_prompt_text))
            else:
                tokens = self._encode_text(text)
            continuations.append((text, tokens))
        return continuations

    def encode_answer_prefix(self, user_turn: str, answer: str) -> Tokens:
        """Return the tokens of `answer` up to and including the first that is not whitespace.

        That may be several tokens, because the space before a digit can be a separate token.
        """
        ((_, tokens),) = self.encode_continuations(user_turn, (answer.strip(),))
        for index, token in enumerate(tokens):
            if self.decode([token]).strip():
                return tokens[: index + 1]
        return tokens[:1]

    def count_answer_tokens(self, prompt: str, answer: str, *, standalone: bool) -> int:
        """Return the number of tokens, at least 1, that a space and `answer` add to `prompt`.

        `answer` is encoded alone if `standalone`, and in chat mode, where no space precedes a reply.
        """
        if standalone or self.chat:
            return max(1, len(self._encode_text(answer)))
        return max(1, len(self._encode_text(f"{prompt} {answer}")) - len(self._encode_text(prompt)))

    def get_base_vocabulary(self) -> dict[str, int]:
        """Return the vocabulary without added tokens, whose names differ between models of one family."""
        added_tokens = self.hf_tokenizer.added_tokens_decoder
        vocabulary = self.hf_tokenizer.get_vocab()
        return {token: token_id for token, token_id in vocabulary.items() if token_id not in added_tokens}

    def decode(self, tokens: list[int]) -> str:
        """Return the text of `tokens`, without special tokens."""
        return str(
            self.hf_tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def find_reasoning_tag(self, tokens: list[int]) -> str | None:
        """Return the opening tag if a chat reply starts with a reasoning block. It may be a special token."""
        if not self.chat:
            return None
        match = OPENING_TAG.match(self.hf_tokenizer.decode(tokens).lstrip())
        return match[0] if match else None

    def create_stop_condition(self, pattern: str) -> Callable[[list[int]], bool]:
        """Return a predicate for whether the generated tokens match the regular expression `pattern`.

        The pattern generalizes a stop sequence. Call the predicate after every token. It skips the search if
        the last token cannot complete a match, because decoding the entire output at every step takes
        quadratic time.
        """
        search = re.compile(pattern).search
        ends_with_newline = NEWLINE_TERMINATED_PATTERN.fullmatch(pattern) is not None

        @cache
        def can_complete_match(token: int) -> bool:
            return not ends_with_newline or "\n" in self.decode([token])

        def has_match(tokens: list[int]) -> bool:
            return can_complete_match(tokens[-1]) and bool(search(self.decode(tokens)))

        return has_match

    def _encode_text(self, text: str, *, parse_special_tokens: bool = False) -> Tokens:
        """Encode `text` without BOS. A special token's text is ordinary unless `parse_special_tokens`."""
        return tuple(
            self.hf_tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=not parse_special_tokens
            )
        )

    def _encode_turn(self, text: str) -> Tokens:
        return self._encode_text(text, parse_special_tokens=True)

    def _render_marked_text(self, prompt: Conversation, reply: str | None) -> str:
        """Return the chat prompt's text, with MARKER before each special token that the template wrote."""
        escaped_messages = [
            message | {"content": self._escape_special_tokens(message["content"])}
            for message in self._build_messages(prompt, reply)
        ]
        return "".join(
            MARKER + segment if segment in self._special_token_ids else segment.replace(MARKER, "")
            for segment in self._special_token_pattern.split(self._render_messages(escaped_messages))
        )

    def _escape_special_tokens(self, text: str) -> str:
        """Insert MARKER between the characters of each special token in `text`, so that it does not match."""
        return self._special_token_pattern.sub(lambda match: MARKER.join(match[0]), text)

    def _encode_marked_text(self, text: str) -> Tokens:
        """Encode the output of `_render_marked_text`. Only marked special tokens get their special ids.

        A fast tokenizer encodes it in one call, because SentencePiece would prepend a space to each segment.
        """
        if not self.hf_tokenizer.is_fast:
            # A slow tokenizer splits the turns itself, and cannot distinguish marked from unmarked tokens.
            segments = re.split(MARKER + self._special_token_pattern.pattern, text)
            return tuple(
                token
                for index, segment in enumerate(segments)  # odd indices are the captured special tokens
                for token in self._encode_text(segment, parse_special_tokens=index % 2 == 1)
            )
        marked_tokenizer, original_ids = self._marked_tokenizer_and_ids
        tokens = marked_tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return tuple(original_ids.get(token, token) for token in tokens)

    @cached_property
    def _marked_tokenizer_and_ids(self) -> tuple[Any, dict[int, int]]:
        """A copy of the tokenizer with a non-special added token for each marked special token.

        The second item maps the id of each such token to the id of the original special token.
        """
        marked_tokenizer = deepcopy(self.hf_tokenizer)
        added_tokens = self.hf_tokenizer.added_tokens_decoder
        marked_tokens = {}
        for text, token_id in self._special_token_ids.items():
            attributes = {name: getattr(added_tokens[token_id], name) for name in ADDED_TOKEN_ATTRIBUTES}
            marked_tokens[token_id] = AddedToken(MARKER + text, **attributes)
        marked_tokenizer.add_tokens(list(marked_tokens.values()))
        original_ids = {
            marked_tokenizer.convert_tokens_to_ids(token.content): token_id
            for token_id, token in marked_tokens.items()
        }
        return marked_tokenizer, original_ids

    def _encode_chat_text(self, text: str) -> Tokens:
        """Encode `text` by turn, so that the system message and demonstrations are cached across rows."""
        if not self._splits_at_special_tokens:
            return self._encode_text(text, parse_special_tokens=True)
        prefix, *segments = self._special_token_pattern.split(text)
        tokens_and_contents = zip(segments[::2], segments[1::2], strict=True)
        turns = [prefix, *(special_token + content for special_token, content in tokens_and_contents)]
        return tuple(
            chain.from_iterable(
                self._encode_turn_cached(turn)
                if len(turn) <= MAX_CACHED_TURN_LENGTH
                else self._encode_turn(turn)
                for turn in turns
            )
        )

    @cached_property
    def _splits_at_special_tokens(self) -> bool:
        """Whether splitting a text before each special token leaves its token ids unchanged.

        A fast tokenizer splits at special tokens first, unless their matching depends on adjacent
        characters or can overlap another added token.
        """
        if not self.hf_tokenizer.is_fast:
            return False
        added_tokens = self.hf_tokenizer.added_tokens_decoder.values()
        inner_characters = {
            character for token in added_tokens if not token.special for character in token.content[1:]
        }
        overlapping_characters = inner_characters | {" ", "\n"}
        return not any(
            token.lstrip
            or token.single_word
            or token.normalized
            or token.content[0] in overlapping_characters
            for token in added_tokens
            if token.special
        )

    def _build_messages(self, prompt: Conversation, reply: str | None) -> Messages:
        messages = prompt.to_messages(has_system_role=self._has_system_role)
        return messages if reply is None else [*messages, {"role": "assistant", "content": reply}]

    def _render_messages(self, messages: Messages) -> str:
        """Render `messages`. The last reply of a reasoning model follows an empty reasoning block."""
        text = self._apply_template(messages)
        if messages[-1]["role"] == "user":
            return text + self.reasoning_suffix
        if not self._has_reasoning_block:
            return text
        # The template may omit that block before an assistant message, so use the generation prompt instead.
        history = messages[:-1]
        return self._render_messages(history) + text.removeprefix(self._render_reply_header(history))

    def _render_reply_header(self, history: Messages) -> str:
        """Return the text that the template writes before an assistant message that follows `history`."""
        text = self._apply_template([*history, {"role": "assistant", "content": MARKER}])
        return text.rpartition(MARKER)[0]

    def _apply_template(self, messages: Messages) -> str:
        try:
            text: str = self.hf_tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] == "user",
                enable_thinking=False,
                chat_template=FIXED_DATE_MACRO + self.hf_tokenizer.get_chat_template(),
            )
        except TemplateError as error:
            raise BenchError(
                f"the model's chat template failed: {summarize_error(error)}\n"
                "Correct it, or use model.chat=false."
            ) from error
        return text

    @cached_property
    def _has_system_role(self) -> bool:
        """Whether the template renders a system message. Gemma 2's raises, and some others drop it."""
        messages = Conversation("a", MARKER, demos=(("b", "c"),)).to_messages(has_system_role=True)
        try:
            return MARKER in self._render_messages(messages)
        except BenchError:
            return False

    def _find_end_of_turn_ids(self) -> set[int]:
        """Return the id of the special token that ends a chat reply, if any.

        Some instruction-tuned checkpoints omit it from their EOS ids.
        """
        if not self.chat:
            return set()
        text_after_reply = self.render_prompt(Conversation("a"), MARKER).rpartition(MARKER)[2]
        match = self._special_token_pattern.search(text_after_reply)
        return {self._special_token_ids[match[0]]} if match else set()
