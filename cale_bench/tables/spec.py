"""Loads a table's YAML file as the settings of each position (section, row and column) in the table."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from cale_bench.config.composer import Composer
from cale_bench.config.keys import Overrides, get_group
from cale_bench.config.overrides import format_sweep
from cale_bench.store.table_manifest import TablePosition
from cale_bench.utils.errors import BenchError
from cale_bench.utils.hashing import compute_digest

BASELINE_SETTINGS = {"method": "none", "decoder": "greedy"}
POSITION_GROUPS = ("dataset", "method", "decoder")  # each position selects one component of each
LIST_KEYS = ("sections", "rows", "columns")
ROW_KEYS = ("method", "decoder", "dataset.prompt", "fit.dataset", "fit.metric")  # also those of a section
COLUMN_KEYS = ("dataset", "group", "metric")
DOCS_HINT = "See docs/tables-and-figures.md."


@dataclass(frozen=True)
class TableSpec:
    """The content of a table's YAML file."""

    name: str
    # `name`, plus a digest of the path if the file was selected by path: two files may have the same name.
    output_stem: str
    is_built_in: bool
    title: str
    models_across: bool
    defaults: Overrides
    # In display order. The `model` and `run` of each position are empty until the table is built.
    settings_by_position: dict[TablePosition, Overrides]

    def filter_positions(self, selected_values: dict[str, list[str]], baseline: Overrides) -> TableSpec:
        """Return the table without the positions that set a key to a value outside `selected_values[key]`.

        The row that matches `baseline` is kept in each remaining column that would otherwise lack one.
        """
        selected_positions = set()
        baseline_positions = set()
        for position, settings in self.settings_by_position.items():
            if all(text in selected_values.get(key, [text]) for key, text in settings.items()):
                selected_positions.add(position)
            if baseline.items() <= settings.items():
                baseline_positions.add(position)

        selected_columns = set(map(get_column_key, selected_positions))
        columns_with_baseline = set(map(get_column_key, selected_positions & baseline_positions))
        for position in baseline_positions:
            if get_column_key(position) in selected_columns - columns_with_baseline:
                selected_positions.add(position)

        settings_by_position = {
            position: settings
            for position, settings in self.settings_by_position.items()
            if position in selected_positions
        }
        return replace(self, settings_by_position=settings_by_position)


def get_column_key(position: TablePosition) -> tuple[str, str]:
    """Return the labels that identify a column. Column labels are unique only within a group."""
    return position.group, position.column


def load_table_spec(composer: Composer, name: str) -> TableSpec:
    """Load and validate a table. `name` is a name in the `table` config group or the path of a YAML file."""
    node = composer.get_output_node("table", name)
    path = Path(name).expanduser()
    if not node:
        raise BenchError(f"{path} needs `rows:` and `columns:`. {DOCS_HINT}")

    is_path = f"table/{name}" in composer.loader.source.aliases or path.suffix in (".yaml", ".yml")
    stem = path.stem if is_path else path.name
    output_stem = f"{stem}-{compute_digest(str(path.resolve()))[:6]}" if is_path else stem

    defaults = _format_settings(path, {key: value for key, value in node.items() if key not in LIST_KEYS})
    title = defaults.pop("title", stem)
    model_layout = defaults.pop("models", "down")
    if model_layout not in ("down", "across"):
        raise BenchError(
            f"{path} has models: {model_layout}, but it must be `down` or `across`. "
            "Name models with `model:`."
        )
    inherited_settings = dict(BASELINE_SETTINGS)
    for group in POSITION_GROUPS:
        if group in defaults:
            inherited_settings[group] = defaults.pop(group)

    settings_by_position = _parse_positions(path, node, inherited_settings)
    return TableSpec(
        name=stem,
        output_stem=output_stem,
        is_built_in=composer.is_built_in("table", name),
        title=title,
        models_across=model_layout == "across",
        defaults=defaults,
        settings_by_position=settings_by_position,
    )


def _parse_positions(
    path: Path, node: dict[str, Any], inherited_settings: Overrides
) -> dict[TablePosition, Overrides]:
    """Return the settings of each combination of a section, a row and a column."""
    sections = _parse_items(path, node, "sections", ROW_KEYS) if "sections" in node else [{"label": ""}]
    columns = _parse_items(path, node, "columns", COLUMN_KEYS)
    rows = _parse_items(path, node, "rows", ROW_KEYS)
    settings_by_position = {}
    for section, row, column in product(sections, rows, columns):
        settings = inherited_settings | section | row | column
        if missing_keys := {"dataset", "metric"} - settings.keys():
            raise BenchError(f"the column {column['label']!r} of {path} needs a {min(missing_keys)}.")
        position = TablePosition(
            model="",
            section=section["label"],
            row=row["label"],
            group=settings.pop("group", ""),
            column=settings.pop("label"),
            metric=settings.pop("metric"),
            run="",
        )
        settings_by_position[position] = settings
    return settings_by_position


def _parse_items(
    path: Path, node: dict[str, Any], list_key: str, allowed_keys: tuple[str, ...]
) -> list[Overrides]:
    """Return the label and settings of each item of `node[list_key]`.

    A group in `allowed_keys`, such as "method", also allows its dotted keys, such as "method.layer".
    """
    item_nodes = node.get(list_key)
    if (
        not isinstance(item_nodes, list)
        or not item_nodes
        or not all(isinstance(item_node, dict) and "label" in item_node for item_node in item_nodes)
    ):
        raise BenchError(f"{path} needs `{list_key}:` as a list in which each item has a label. {DOCS_HINT}")
    items = [_format_settings(path, item_node) for item_node in item_nodes]
    labels = [(item.get("group", ""), item["label"]) for item in items]
    for item, label in zip(items, labels, strict=True):
        for key in item.keys() - {"label", *allowed_keys}:
            if get_group(key) not in allowed_keys or key == "dataset.prompt":
                raise BenchError(f"{list_key} in {path} cannot set `{key}`. {DOCS_HINT}")
        if labels.count(label) > 1:
            raise BenchError(f"two {list_key} in {path} are labelled {item['label']!r}. Use unique labels.")
    return items


def _format_settings(path: Path, mapping: dict[str, Any]) -> Overrides:
    """Convert YAML values to command-line text. A list becomes its comma-separated items."""
    settings = {}
    for key, value in mapping.items():
        items = value if isinstance(value, list) else [value]
        is_malformed = any(isinstance(item, dict | list) or item == "" for item in items)
        # YAML splits an unquoted `key: a,b` in braces into `key: a`, and a key `b` with no value.
        lacks_value = value is None and (key == "label" or not str(key)[:1].isalpha())
        if not items or is_malformed or lacks_value:
            raise BenchError(
                f"`{key}` in {path} needs a value as on the command line, in quotes if it has commas. "
                "Only rows, sections and columns can be nested."
            )
        settings[str(key)] = format_sweep(value)
    return settings
