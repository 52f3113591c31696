"""Restores the numbers that a float column changed: 1931 written as 1931.0, or a widened float32 0.1."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cale_bench.tasks.user.value_parsing import NumberText, is_blank


def parse_float_columns(records: Sequence[dict[str, Any]], text_type: type[str]) -> None:
    """Replace text with floats, in place, in each column that has only integral floats and missing values.

    pandas writes an integer column with a missing value in that form.
    `text_type` is the type of a number in `records`: str for CSV, and NumberText for JSON.
    """
    for name in set().union(*records):
        texts = (record[name] for record in records if not is_blank(record.get(name)))
        if not all(isinstance(text, text_type) and _is_integral_float_repr(text) for text in texts):
            continue
        filled_records = [record for record in records if not is_blank(record.get(name))]
        if len(filled_records) < len(records):
            for record in filled_records:
                record[name] = float(record[name])


def _is_integral_float_repr(text: str) -> bool:
    return NumberText(text).is_float_repr() and float(text).is_integer()


def convert_arrow_column(column: Any) -> list[Any]:
    """Return `column.to_pylist()`, except that a float32 or a float16 keeps its numpy type at any depth."""
    values: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    if not has_narrow_floats(column.type):
        return values
    return [_narrow_floats(value, column.type) for value in values]


def has_narrow_floats(arrow_type: Any) -> bool:
    """Return whether `arrow_type` is or contains float32 or float16."""
    import pyarrow as pa

    if pa.types.is_float32(arrow_type) or pa.types.is_float16(arrow_type):
        return True
    return any(has_narrow_floats(arrow_type.field(index).type) for index in range(arrow_type.num_fields))


def _narrow_floats(value: Any, arrow_type: Any) -> Any:
    import pyarrow as pa

    if value is None:
        return None
    if pa.types.is_float32(arrow_type):
        return np.float32(value)
    if pa.types.is_float16(arrow_type):
        return np.float16(value)
    if pa.types.is_struct(arrow_type):
        return {field.name: _narrow_floats(value[field.name], field.type) for field in arrow_type}
    if pa.types.is_map(arrow_type):
        return {key: _narrow_floats(item, arrow_type.item_type) for key, item in value.items()}
    if isinstance(value, list):
        return [_narrow_floats(item, arrow_type.value_type) for item in value]
    return value
