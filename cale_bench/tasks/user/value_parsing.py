"""Converts the value in one cell of a user's table to the text that was typed."""

import json
import re
import unicodedata
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

SEQUENCE_TYPES = (list, tuple, np.ndarray)
CONTAINER_TYPES = (*SEQUENCE_TYPES, set, dict)
MAX_XLSX_CELL_CHARACTERS = 32_767
MAX_POSITIONAL_FLOAT = 1e21  # a larger float keeps its exponent


class NumberText(str):
    """An unquoted number in JSON or in a repr, with its digits as they were written."""

    def is_float_repr(self) -> bool:
        """Return whether Python writes a float this way: 1931.0 and 0.1, but not 1.10 or 7."""
        is_number = re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", self) is not None
        return is_number and repr(float(self)) == self


@dataclass(frozen=True)
class UnreadableValue:
    """Replaces a value that cannot be read. It causes an error only if its column is used."""

    error_message: str  # completes "its answer ...", and gives the fix


def is_blank(value: Any) -> bool:
    if value is None or isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, CONTAINER_TYPES):
        return False
    import pandas as pd

    return pd.isna(value) is True  # an array-like gives an array


# json.loads would construct a decoder in each call.
JSON_DECODER = json.JSONDecoder(parse_int=NumberText, parse_float=NumberText, parse_constant=lambda _: None)


def parse_json(text: str) -> Any:
    """Parse `text`, with NumberText for each number and None for NaN and Infinity."""
    return JSON_DECODER.decode(text.removeprefix("\ufeff"))  # concatenated files have a BOM each


def read_displayed_value(cell: Any) -> Any:
    """Return an openpyxl cell's value as it is displayed, or UnreadableValue.

    A number whose format only adds zeros keeps them, as in 007 and 1.0.
    """
    value = cell.value
    number_format = cell.number_format
    if cell.data_type == "e":
        return UnreadableValue(f"is the spreadsheet error {value}. Correct it, or save it as text.")
    if isinstance(value, str) and len(value) == MAX_XLSX_CELL_CHARACTERS:
        return UnreadableValue(
            f"was truncated to {MAX_XLSX_CELL_CHARACTERS:,} characters, the limit of an XLSX cell. "
            "Export the data again as JSONL or Parquet."
        )
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")  # Excel's escape, which openpyxl leaves in
    if cell.data_type != "n" or value is None or number_format in ("General", "@"):
        return value
    padding_match = re.fullmatch(r"0+(?:\.(0+))?", number_format)
    if padding_match:
        width = len(number_format) + (1 if value < 0 else 0)
        precision = len(padding_match[1] or "")
        displayed_text = f"{value:0{width}.{precision}f}"
        if float(displayed_text) == value:
            return displayed_text
    return UnreadableValue(
        f"is {value} but is displayed in the format {number_format}. Save that column as text."
    )


def convert_to_text(value: Any, role: str) -> str:
    """Return a scalar as stripped, normalized text. For any other value, raise ValueError naming `role`."""
    if is_blank(value):
        return ""
    if isinstance(value, UnreadableValue):
        raise ValueError(f"its {role} {value.error_message}")
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating):
        return format_float(value)
    if not isinstance(value, str | Number):
        raise ValueError(f"its {role} is stored as {str(value)[:60]}, not as text. Save that column as text.")
    # Models write an accented letter as one character, and macOS may save it as two.
    text = unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").strip()
    text.encode()  # a lone surrogate from a JSON escape would crash the tokenizer
    return text


def format_float(value: float | np.floating[Any]) -> str:
    """Return the shortest text that identifies `value` at its precision, with no trailing `.0`."""
    number = float(str(value)) + 0.0  # the addition turns -0.0 into 0.0
    if number.is_integer() and abs(number) < MAX_POSITIONAL_FLOAT:
        return np.format_float_positional(number, trim="-")
    return repr(number)
