"""Converts Python objects to command-line overrides, and in-memory rows to dataset rows or files."""

import json
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cale_bench.config.interpolation import escape_interpolations
from cale_bench.config.overrides import format_sweep, quote_text
from cale_bench.core.fitted_fields import list_setting_fields
from cale_bench.decoders.base import Decoder
from cale_bench.methods.base import Method
from cale_bench.tasks.base import Row
from cale_bench.tasks.user import value_parsing
from cale_bench.tasks.user.columns import ROLES, is_checked_column
from cale_bench.tasks.user.float_columns import convert_arrow_column, has_narrow_floats
from cale_bench.tasks.user.nested_values import join_passages
from cale_bench.tasks.user.row_reader import make_size_checked_row
from cale_bench.tasks.user.serialized_columns import decode_context_column
from cale_bench.tasks.user.tabular import normalize_column_name
from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import write_atomically
from cale_bench.utils.hashing import compute_digest

type PathOrName = str | PathLike[str]
type InputRows = pd.DataFrame | Iterable[Mapping[str, Any]]  # a datasets.Dataset is such an iterable


def format_path_or_name(path_or_name: PathOrName) -> str:
    """Return a string unchanged. Make a path object absolute, so it cannot match a preset or a hub id."""
    if isinstance(path_or_name, str):
        return path_or_name
    return str(Path(path_or_name).expanduser().absolute())


def format_setting(value: object) -> str:
    """Return `value` as command-line text.

    A list is a sweep and a tuple is a single value. In a path object, `${...}` is literal text.
    """
    if isinstance(value, PathLike):
        return str(escape_interpolations(str(value)))
    return format_sweep(value)


def format_component_override(group: str, components: Sequence[object]) -> tuple[str, dict[str, object]]:
    """Return the override that selects `components`, and the instances among them by name."""
    items = []
    instances: dict[str, object] = {}
    for component in components:
        if isinstance(component, str):
            items.append(component)
        elif isinstance(component, Method | Decoder):
            _validate_instance(component)
            name = _format_instance_name(component)
            instances[name] = component
            items.append(quote_text(name))
        else:
            raise BenchError(f"{group}={component!r} is neither a name nor an instance of {group.title()}.")
    if not items:
        raise BenchError(f"no {group} was given. Name one, or leave the argument out.")
    return ",".join(items), instances


def _validate_instance(instance: Method | Decoder) -> None:
    """Raise BenchError unless all the state of `instance` is in hashable fields, which form its cache key."""
    class_name = type(instance).__name__
    if undeclared_names := vars(instance).keys() - {field.name for field in fields(instance)}:
        raise BenchError(
            f"{class_name} keeps {min(undeclared_names)} outside its fields. "
            "Make that a field of the dataclass."
        )
    for name, value in vars(instance).items():
        try:
            hash(value)
            compute_digest(value)
        except TypeError as error:
            raise BenchError(
                f"{class_name}.{name} must be a number, text, None or a tuple of those."
            ) from error


def _format_instance_name(instance: Method | Decoder) -> str:
    """Return the class name with any non-default settings, such as "Shift(by=3.5)", for run.json."""
    class_name = type(instance).__name__
    values = vars(instance)
    arguments = [
        f"{field.name}={values[field.name]!r}"
        for field in list_setting_fields(instance)
        if values[field.name] != field.default
    ]
    return f"{class_name}({', '.join(arguments)})" if arguments else class_name


def convert_to_dataframe(rows: InputRows) -> pd.DataFrame:
    """Return `rows` as a DataFrame. Values keep their types: 7 next to a missing value is not 7.0."""
    if isinstance(rows, pd.DataFrame):
        return rows
    records = list(rows)
    if not all(isinstance(record, Mapping) for record in records):
        raise BenchError("rows must be a list of dicts, a DataFrame or one split of a Dataset.")
    frame = pd.DataFrame(records, dtype=object)
    # Importing datasets is slow, and a caller that passes a Dataset has already imported it.
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(rows, datasets.Dataset) and rows.format["type"] is None:
        for field in rows.data.schema:
            if field.name in frame and has_narrow_floats(field.type):  # iteration widens them to float64
                values = convert_arrow_column(rows.with_format("arrow")[:][field.name])
                frame[field.name] = pd.Series(values, dtype=object)
    return frame


def parse_question_rows(frame: pd.DataFrame, column_names: Mapping[str, str]) -> list[Row]:
    """Return a row with an empty answer for each question in `frame`.

    `column_names` maps a role, such as "context", to its column name in the file that the cell was run on.
    """
    frame = _assign_role_columns(frame, column_names)
    if "question" not in frame or frame.empty:
        raise BenchError("there is nothing to answer. Each row needs a `question`, and may have a `context`.")
    questions = _list_json_values(frame["question"])
    contexts = _list_json_values(frame["context"]) if "context" in frame else [None] * len(frame)
    value_pairs = zip(questions, decode_context_column(contexts), strict=True)
    rows = []
    for row_number, (question_value, context_value) in enumerate(value_pairs, 1):
        try:
            question = value_parsing.convert_to_text(question_value, "question")
            context = join_passages(context_value)
            if not question:
                raise ValueError("it has no question. Fill it in, or drop the row.")
            rows.append(make_size_checked_row(question, context, [""], str(row_number)))
        except ValueError as error:
            raise BenchError(f"row {row_number}: {error}") from error
    return rows


def _assign_role_columns(frame: pd.DataFrame, column_names: Mapping[str, str]) -> pd.DataFrame:
    """Normalize the column names, and copy each column in `column_names` to a column named after its role."""
    frame = frame.rename(columns=normalize_column_name)
    frame = frame.loc[:, ~frame.columns.duplicated(keep="last")]
    columns_by_role = {}
    for role, name in column_names.items():
        normalized_name = normalize_column_name(name)
        if normalized_name in frame:
            columns_by_role[role] = frame[normalized_name]
    return frame.assign(**columns_by_role)


def write_rows_file(rows: InputRows, store_directory: Path, column_names: Collection[str] = ()) -> Path:
    """Write `rows` as JSONL in the store, so that they are read, validated and rescored like any user's file.

    Values are saved for the columns that have a role, are in `column_names`, or may contain choices or gold
    answers. For any other column, only the name is saved.
    """
    frame = convert_to_dataframe(rows)
    if not frame.columns.is_unique:
        raise BenchError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]}. Drop one.")
    used_names = set(map(normalize_column_name, (*ROLES, *column_names)))
    # DataFrame.to_json would round floats, and widen a float32 0.1 to 0.100000001.
    columns = []
    for name, column in frame.items():
        if normalize_column_name(name) in used_names or is_checked_column(str(name)):
            columns.append(_list_json_values(column))
        else:
            columns.append([None] * len(frame))
    keys = list(map(str, frame.columns))
    records = (dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=True))
    text = "".join(json.dumps(record) + "\n" for record in records)
    path = store_directory / "rows" / compute_digest(text) / "rows.jsonl"
    write_atomically(path, text)
    return path


def _list_json_values(column: pd.Series[Any]) -> list[Any]:
    values = column.array
    if isinstance(column.dtype, pd.ArrowDtype):  # iteration would widen a float32
        return list(map(_convert_to_json_value, convert_arrow_column(pa.array(values))))
    return list(map(_convert_to_json_value, values))


def _convert_to_json_value(value: object) -> object:
    """Return a JSON-serializable form of `value`.

    A float is formatted as text, because the file reader keeps a JSON number's digits: 7.0 would stay 7.0.
    """
    if isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json_value(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return _convert_to_json_value(value[()])
    if isinstance(value, list | tuple | np.ndarray | pd.api.extensions.ExtensionArray):
        return list(map(_convert_to_json_item, value))
    if isinstance(value, set):
        return sorted(map(_convert_to_json_value, value), key=str)
    try:
        return value_parsing.convert_to_text(value, "value") or None
    except ValueError:
        return {
            "unreadable": repr(value)
        }  # the reader rejects it, naming its row, only if its column is used


def _convert_to_json_item(item: object) -> object:
    """Convert a list item. A number stays a number, so that the reader can detect a (passage, score) pair."""
    if isinstance(item, float | np.floating | np.integer) and np.isfinite(item):
        return json.loads(value_parsing.convert_to_text(item, "value"))
    return _convert_to_json_value(item)
