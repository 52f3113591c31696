"""The types of run.json and of a line of samples.jsonl, in format 1. See docs/reports.md."""

from functools import cache
from typing import Any, Self, TypedDict

import msgspec
from msgspec import field

Number = int | float  # msgspec would convert an int to a float for a plain `float` field
RowId = str | int  # a user's task may number its rows


class JsonRecord(msgspec.Struct, kw_only=True):
    """A validated JSON object. `to_json` restores its undeclared keys and its key order.

    A field that defaults to None is an optional key, which is not written while it is None.
    """

    raw_json: Any = field(default_factory=dict)  # the object that `from_json` received

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Raise msgspec.ValidationError, which names the field, if one is missing or has the wrong type."""
        record = msgspec.convert(cls._select_typed_items(content), cls)
        _attach_raw_json(record, content)
        return record

    @classmethod
    def _select_typed_items(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Return the part of `content` that is converted to fields. The rest is only kept in `raw_json`."""
        return content

    def to_json(self) -> dict[str, Any]:
        content = dict(self.raw_json)
        for key, declared_field in _get_fields_by_key(type(self)).items():
            value = getattr(self, declared_field.name)
            if value is not None or declared_field.required or key in content:
                content[key] = _encode_value(value)
        return content

    def get_undeclared_items(self) -> dict[str, Any]:
        declared_keys = _get_fields_by_key(type(self))
        return {key: value for key, value in self.raw_json.items() if key not in declared_keys}

    def copy_undeclared_items(self, source: Self) -> None:
        self.raw_json = self.to_json() | source.get_undeclared_items()


@cache
def _get_fields_by_key(record_type: type[JsonRecord]) -> dict[str, msgspec.structs.FieldInfo]:
    return {info.encode_name: info for info in msgspec.structs.fields(record_type) if info.name != "raw_json"}


def _is_record_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], JsonRecord)


def _attach_raw_json(value: Any, content: Any) -> None:
    """Set `raw_json` on each record in `value`, which was converted from `content`."""
    if isinstance(value, JsonRecord):
        value.raw_json = content
        for key, declared_field in _get_fields_by_key(type(value)).items():
            _attach_raw_json(getattr(value, declared_field.name), content.get(key))
    elif _is_record_list(value):
        for record, record_content in zip(value, content, strict=True):
            _attach_raw_json(record, record_content)


def _encode_value(value: Any) -> Any:
    if isinstance(value, JsonRecord):
        return value.to_json()
    if _is_record_list(value):
        return [record.to_json() for record in value]
    return value


class ModelRecord(JsonRecord, kw_only=True):
    """The model's settings, with `revision`, `dtype` and `chat` resolved."""

    path: str
    revision: str
    dtype: str
    chat: bool
    amateur: str | None
    gpus: int | None = None


class DatasetRecord(JsonRecord, kw_only=True):
    """The task's settings. The declared ones are those that reports read from every task."""

    subset: str
    prompt: str

    @property
    def settings(self) -> dict[str, Any]:
        """All settings by name, including those that the task's class adds."""
        return self.to_json()


class ConfigRecord(JsonRecord, kw_only=True):
    """All resolved settings."""

    model: ModelRecord
    dataset: DatasetRecord
    method: dict[str, Any]
    decoder: dict[str, Any]
    out: str
    data_dir: str | None
    limit: int | None
    validation: int | None
    seed: int
    split: str
    against: str
    device: str
    batch_tokens: int | None
    kv_gb: Number | None
    workers: int | str | None = None

    def get_component_settings(self, group: str) -> dict[str, Any]:
        """Return the settings of `group`, which is model, dataset, method or decoder."""
        settings: dict[str, Any] = _encode_value(getattr(self, group))
        return settings


class TrialRecord(JsonRecord, kw_only=True):
    """One candidate of a search. Its undeclared keys are the candidate's settings."""

    score: Number


class SearchRecord(JsonRecord, kw_only=True):
    """The summary of a search on validation rows. Scores are percentages."""

    dataset: str
    metric: str
    score: Number
    baseline: Number  # the score of the unmodified model
    trials: int
    curve: list[TrialRecord] | None = None
    kl: list[Number] | None = None  # by block, if the layer was selected by KL divergence
    decoder: str | None = None  # the decoder that the trials used, if the search depends on it


class FitRecord(JsonRecord, kw_only=True):
    """The result of fitting a cell, or one fold of a cross-fitted cell.

    The selected value of each searched setting is stored in the same JSON object, so a user's setting can
    have the name of a field. That field is then None, and `to_json` preserves the setting's value.
    """

    ids: list[RowId] | None = None  # the rows that it was fitted on
    learned: dict[str, dict[str, Any]] | None = None  # by group: method or decoder
    search: SearchRecord | None = None
    tested: list[RowId] | None = None  # only in a fold: the rows that it is evaluated on
    folds: list[FitRecord] | None = None  # only in a cross-fitted cell

    @property
    def selected_settings(self) -> dict[str, Any]:
        """The selected value of each searched setting, such as `layer`, unless a field has its name."""
        return self.get_undeclared_items()

    @classmethod
    def _select_typed_items(cls, content: dict[str, Any]) -> dict[str, Any]:
        items = {key: value for key, value in content.items() if _is_fit_field(key, value)}
        if "folds" in items:
            items["folds"] = [cls._select_typed_items(fold) for fold in items["folds"]]
        return items

    def to_json(self) -> dict[str, Any]:
        settings = {key: value for key, value in self.raw_json.items() if not _is_fit_field(key, value)}
        return super().to_json() | settings


def _is_fit_field(key: str, value: object) -> bool:
    """Return whether an item of `fit` is a field of FitRecord. Settings never contain JSON objects."""
    if key in ("learned", "search"):
        return isinstance(value, dict)
    if key == "folds":
        return isinstance(value, list) and all(isinstance(fold, dict) for fold in value)
    if key in ("ids", "tested"):
        return isinstance(value, list) and all(type(row_id) in (str, int) for row_id in value)
    return False


class WinnerRecord(JsonRecord, kw_only=True):
    """The fields of the fitted method and decoder, from which `load_cell` rebuilds them."""

    method: dict[str, Any]
    decoder: dict[str, Any]
    key: str
    run_from: str  # the working directory of the command
    dataset_key: str | None = None  # only for a user's task class


class TimingsRecord(JsonRecord, kw_only=True):
    """The `grid_` fields cover all cells of the command that completed this cell."""

    seconds_per_row: Number | None = None
    grid_load_seconds: Number | None = None
    grid_fit_seconds: Number | None = None
    grid_test_seconds: Number | None = None

    def merge_values(self, overrides: TimingsRecord) -> TimingsRecord:
        return TimingsRecord.from_json(self.to_json() | overrides.to_json())


class VersionsRecord(JsonRecord, kw_only=True):
    cale_bench: str = field(name="cale-bench")
    torch: str
    transformers: str


class RunRecord(JsonRecord, kw_only=True):
    """The contents of run.json."""

    format: int
    id: str
    model: str
    dataset: str
    method: str
    decoder: str
    complete: bool
    n: int
    metrics: dict[str, Number]  # percentages by metric name, empty until the run is complete
    metric_names: list[str]
    config: ConfigRecord
    dataset_revisions: dict[str, str] | None = None  # commits by hub id
    changed: dict[str, Any]  # the settings that differ from their defaults, by dotted key
    selection: str | None  # how the layer was selected
    as_published: bool
    notes: list[str]
    comparison: str  # runs with the same digest are comparable
    variants: list[str]  # runs with a common digest can share samples
    created: str
    timings: TimingsRecord
    versions: VersionsRecord
    fit: FitRecord
    winner: WinnerRecord | None = None
    unscored: dict[str, str] | None = None  # by metric name, why it has no score
    fallbacks: dict[str, str] | None = None  # by fast path, why it was disabled
    undefined: str | None = None  # why the cell cannot run. Such a record is reported, but never stored

    @classmethod
    def _select_typed_items(cls, content: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(content.get("fit"), dict):
            return content
        return content | {"fit": FitRecord._select_typed_items(content["fit"])}


class SampleCost(TypedDict):
    passes_per_token: float
    token_passes: float


class Sample(TypedDict, total=False):
    """A line of samples.jsonl. Generation, scoring and storage each add keys. It is not validated."""

    id: str
    key: str  # the cache key
    group: str  # the row's cluster in the statistics
    prompt: str
    prompt_no_context: str  # only if the decoder reads it
    truncated: bool
    answers: list[str]
    reference: dict[str, Any]
    # Generation tasks
    tokens: list[int]
    output: str
    stop: str
    prediction: str
    # Multiple-choice tasks
    choices: list[str]
    continuations: list[str]
    logprobs: list[float]
    # By metric name
    scores: dict[str, float]
    weights: dict[str, float]
    scored_by: dict[str, str]  # the scorer's version

    cost: SampleCost
