"""Parses the text that pandas and datasets write for a nested value: JSON, or a Python or numpy repr."""

import ast
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from cale_bench.tasks.user.value_parsing import NumberText, parse_json


def compile_token(pattern: str) -> re.Pattern[str]:
    """Return a regex that skips leading whitespace and captures `pattern` as group 1."""
    return re.compile(rf"\s*({pattern})")


CONSTANTS = {
    "True": True,
    "False": False,
    "np.True_": True,
    "np.False_": False,
    "None": None,
    "nan": None,
    "<NA>": None,
}
STRING = compile_token(r"""'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+\"""")
NUMBER = compile_token(r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|inf\b)")
CONSTANT = compile_token("|".join(map(re.escape, CONSTANTS)))
ELLIPSIS = compile_token(r"\.\.\.")
ARRAY_PREFIX = compile_token(r"(?:array|np\.\w+)\(")
ARRAY_SUFFIX = compile_token(r"(?:,\s*(?:dtype=[\w'<>|\[\]]+|shape=\([\d, ]*\)))*\)")
OPENING_BRACKET = compile_token(r"[\[({]")
LIST_END = compile_token(r"\]")
TUPLE_END = compile_token(r"\)")
DICT_END = compile_token(r"\}")
COMMA = compile_token(",")
COLON = compile_token(":")
LIST_SEPARATOR = compile_token(r",|(?<=\s)")
TUPLE_SEPARATOR = compile_token(r",|(?=\))")
DICT_SEPARATOR = compile_token(r",|(?=\})")
# Series.unique() returns an extension array, whose repr has a header and a footer around the list.
EXTENSION_ARRAY = re.compile(r"<\w+Array>\n(\[.*\])\nLength: \d+, dtype: \S+", re.DOTALL)


@dataclass(frozen=True)
class ParsedLiteral:
    value: Any
    syntax: Literal["json", "python", "numpy"]  # the first of these that accepts the text
    is_abbreviated: bool = False  # `...` replaces some items


def parse_literal(text: str) -> ParsedLiteral | None:
    """Return None unless all of `text` is one list, tuple, set, dict or array."""
    text = text.strip()
    extension_array = EXTENSION_ARRAY.fullmatch(text)
    if extension_array:
        text = extension_array[1]
    elif not text.startswith(("[", "(", "{", "array(")):
        return None
    if not text.startswith(("['", "{'")):  # skip a JSON parse that would fail
        with suppress(ValueError, RecursionError):
            return ParsedLiteral(parse_json(text), "json")
    parser = ReprParser(text)
    try:
        value = parser.parse_value()
    except ValueError, SyntaxError, RecursionError:
        return None
    if parser.offset < len(text):
        return None
    syntax: Literal["python", "numpy"] = "numpy" if parser.has_numpy_syntax or extension_array else "python"
    return ParsedLiteral(value, syntax, parser.is_abbreviated)


class ReprParser:
    """A recursive descent parser. ast.literal_eval would read numpy's ['a' 'b'] as ['ab']."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.offset = 0
        self.has_numpy_syntax = False
        self.is_abbreviated = False

    def accept_token(self, pattern: re.Pattern[str]) -> str | None:
        """Consume and return the next token if it matches `pattern`. Otherwise return None."""
        match = pattern.match(self.text, self.offset)
        if match is None:
            return None
        self.offset = match.end()
        return match[1]

    def expect_token(self, pattern: re.Pattern[str]) -> str:
        token = self.accept_token(pattern)
        if token is None:
            raise ValueError(f"expected {pattern.pattern} at offset {self.offset}")
        return token

    def parse_value(self) -> Any:
        if token := self.accept_token(STRING):
            if "\\" not in token:
                return token[1:-1]
            with warnings.catch_warnings(action="ignore"):  # an invalid escape sequence is a SyntaxWarning
                return ast.literal_eval(token)
        if bracket := self.accept_token(OPENING_BRACKET):
            if bracket == "[":
                return self.parse_list()
            return self.parse_tuple() if bracket == "(" else self.parse_dict_or_set()
        if token := self.accept_token(NUMBER):
            if token.endswith(".") or "e" in token:  # numpy's notation: 1931. and 1.931e+03
                if token.endswith("."):
                    self.has_numpy_syntax = True
                return float(token)
            return NumberText(token)
        if token := self.accept_token(CONSTANT):
            return CONSTANTS[token]
        if self.accept_token(ELLIPSIS):
            self.is_abbreviated = True
            return None
        self.expect_token(ARRAY_PREFIX)
        self.has_numpy_syntax = True
        value = self.parse_value()
        self.expect_token(ARRAY_SUFFIX)
        return value

    def parse_list(self) -> list[Any]:
        """Python separates all items with commas, and numpy separates all of them with whitespace."""
        items: list[Any] = []
        separators = set()
        while not self.accept_token(LIST_END):
            if items:
                separators.add(self.expect_token(LIST_SEPARATOR))
            items.append(self.parse_value())
        if len(separators) > 1:
            raise ValueError("some items are separated by commas and others by whitespace")
        if separators == {""}:
            self.has_numpy_syntax = True
        return items

    def parse_tuple(self) -> tuple[Any, ...]:
        items = []
        while not self.accept_token(TUPLE_END):
            items.append(self.parse_value())
            self.expect_token(COMMA if len(items) == 1 else TUPLE_SEPARATOR)  # (1931) is not a tuple
        return tuple(items)

    def parse_dict_or_set(self) -> dict[str, Any] | set[str]:
        mapping: dict[str, Any] = {}
        members: set[str] = set()
        while not self.accept_token(DICT_END):
            key = self.parse_value()
            if not isinstance(key, str):
                raise ValueError(f"the key {key!r} is not a string or a number")
            if self.accept_token(COLON):
                mapping[key] = self.parse_value()
            else:
                members.add(key)
            self.expect_token(DICT_SEPARATOR)
        if mapping and members:
            raise ValueError("some items have a key and others have none")
        return members or mapping
