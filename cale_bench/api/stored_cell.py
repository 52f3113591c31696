"""`load_cell` and `answer`: apply a stored cell's fitted method and decoder to new questions."""

import os
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, chdir, nullcontext
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import pandas as pd

from cale_bench.api.code_checks import warn_about_edited_modules
from cale_bench.api.inputs import (
    InputRows,
    PathOrName,
    convert_to_dataframe,
    format_path_or_name,
    format_setting,
    parse_question_rows,
)
from cale_bench.config import plugins
from cale_bench.config.cells import CellResolver, resolve_root_settings
from cale_bench.config.composer import Composer
from cale_bench.config.grids import resolve_default
from cale_bench.config.interpolation import escape_interpolations
from cale_bench.config.registry import SearchPath
from cale_bench.config.stored_tasks import load_stored_tasks
from cale_bench.core.component import get_code_version, is_user_class, refresh_versions
from cale_bench.core.settings import RunSettings
from cale_bench.decoders.amateur import WithAmateur
from cale_bench.decoders.base import Decoder
from cale_bench.engine.checkpoint import Checkpoint, inspect_checkpoint
from cale_bench.methods.base import Method
from cale_bench.models.files import PRELOADED_NAME_PREFIX
from cale_bench.models.settings import ModelSettings
from cale_bench.runner.ask import apply_dataset_prompt, check_prompt_includes_context
from cale_bench.runner.scoring import ScorerManager
from cale_bench.runner.session import ModelSession
from cale_bench.runner.spec import ComponentConfig
from cale_bench.runner.variant import Variant
from cale_bench.store.run import Run
from cale_bench.store.schema import WinnerRecord
from cale_bench.tasks.base import Row, Task
from cale_bench.tasks.cale.protocol import QuestionTask
from cale_bench.tasks.user.file_task import UserFile
from cale_bench.utils.errors import BenchError, make_unknown_name_error
from cale_bench.versioning.module_state import is_current_class
from cale_bench.versioning.setting_files import get_file_digests, has_relative_path
from cale_bench.versioning.snapshot import ignore_state_changes

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

ANSWER_COLUMNS = ["question", "prediction", "output", "stop", "truncated", "prompt"]
VARIANT_DESCRIPTION = "the code of the method and decoder, or the files that their settings name,"
DATASET_DESCRIPTION = "the code of the dataset, or the files that it names,"


class LoadCellOptions(TypedDict, total=False):
    """The inputs that a run.json does not contain. In particular, a run.json never names code to import."""

    model: PathOrName | PreTrainedModel  # needed if the model has moved, or was passed as an instance
    tokenizer: PreTrainedTokenizerBase
    classes: Sequence[type]  # the classes of a method or decoder that was passed as an instance
    config_dir: PathOrName
    device: str
    data_dir: PathOrName


@dataclass(frozen=True)
class StoredCell:
    """A stored cell's method and decoder. The first call of `answer` loads the model, which stays loaded."""

    method: Method
    decoder: Decoder
    _run: Run = field(repr=False)
    _options: LoadCellOptions = field(repr=False)
    # The file digests of the method and decoder, or None if their cache key differed from the stored key.
    _confirmed_file_digests: list[dict[str, str]] | None = field(default=None, repr=False, compare=False)

    def answer(self, questions: InputRows) -> pd.DataFrame:
        """Answer each row of `questions`, in order. A row needs a `question`, and may have a `context`."""
        refresh_versions()
        _warn_if_unconfirmed(self._is_unchanged_since_load(), VARIANT_DESCRIPTION)
        _warn_if_unconfirmed(self._has_stored_task_key(), DATASET_DESCRIPTION)
        with ignore_state_changes():
            return self._generate_answers(convert_to_dataframe(questions))

    def _generate_answers(self, frame: pd.DataFrame) -> pd.DataFrame:
        rows = self._prepare_rows(frame)
        task = self._dataset.value
        if isinstance(task, QuestionTask):
            task = replace(task, length="free")  # `gold` would need the answer
        variants_by_row = dict.fromkeys(rows, (Variant(self.method, self.decoder),))
        runner = self._session.inference_runner
        with _enter_run_directory(self._run, self._component_classes | {"dataset": type(task)}):
            samples = {
                row: sample for row, _, sample in runner.generate_samples(task, variants_by_row, "Answering")
            }
        records = [{"question": row.question} | samples[row] for row in rows]
        return pd.DataFrame(records, index=frame.index, columns=ANSWER_COLUMNS)

    def _prepare_rows(self, frame: pd.DataFrame) -> list[Row]:
        """Parse the questions, and add the dataset's system message and demonstrations."""
        dataset = self._dataset
        task = dataset.value
        rows = parse_question_rows(frame, task.columns if isinstance(task, UserFile) else {})
        if isinstance(task, UserFile) and not task.shots:  # the file is not needed, and may have been deleted
            check_prompt_includes_context(dataset, rows)
            return rows
        settings = self._settings  # resolves relative paths, so it must precede the change of directory
        with _enter_run_directory(self._run, {"dataset": type(task)}):
            return apply_dataset_prompt(dataset, settings, rows).test

    @property
    def _component_classes(self) -> dict[str, type]:
        return {"method": type(self.method), "decoder": type(self.decoder)}

    def _is_unchanged_since_load(self) -> bool:
        """Return whether the method and decoder have the code and files that `load_cell` confirmed."""
        with _enter_run_directory(self._run, self._component_classes):
            if self._confirmed_file_digests is None:  # `load_cell` has already warned
                return True
            if all(map(is_current_class, self._component_classes.values())):
                return Variant(self.method, self.decoder).cache_key == _get_winner(self._run).key
            # A later command has unloaded their modules, which cannot be compared with a fresh import.
            return _list_file_digests(self.method, self.decoder) == self._confirmed_file_digests

    def _has_stored_task_key(self) -> bool:
        """Return False if the task is a user's class whose cache key differs from the stored key."""
        task = self._dataset.value
        stored_key = _get_winner(self._run).dataset_key
        if stored_key is None or not is_user_class(type(task)) or not is_current_class(type(task)):
            return True
        with _enter_run_directory(self._run, {"dataset": type(task)}):
            return bool(task.cache_key == stored_key)

    def _resolve_path(self, name: str) -> str:
        """Resolve `name` against the run's working directory if it exists there. A hub id is unchanged."""
        path = Path(_get_winner(self._run).run_from, name)
        return str(path) if path.exists() else name

    @cached_property
    def _dataset(self) -> ComponentConfig[Task]:
        (task,) = load_stored_tasks([self._run], _create_composer(self._options))
        if isinstance(task, UserFile):
            task = replace(task, path=self._resolve_path(task.path))
        return ComponentConfig(self._run.record.dataset, replace(task, context="own"))

    @cached_property
    def _settings(self) -> RunSettings:
        """The run's seed, which selects its demonstrations, with the caller's `device` and `data_dir`."""
        config = self._run.record.config
        data_dir: PathOrName | None = config.data_dir
        if config.data_dir:
            data_dir = self._resolve_path(config.data_dir)
        data_dir = self._options.get("data_dir", data_dir)
        if data_dir and "://" not in str(data_dir):  # `answer` may change directory
            data_dir = Path(data_dir).expanduser().absolute()
        values: dict[str, object] = {"seed": config.seed, "data_dir": data_dir}
        if "device" in self._options:
            values["device"] = self._options["device"]
        overrides = {key: format_setting(escape_interpolations(value)) for key, value in values.items()}
        return resolve_root_settings(Composer(overrides))[0].run

    @cached_property
    def _session(self) -> ModelSession:
        record = self._run.record
        settings = self._settings
        model_settings = _restore_model_settings(self._run)
        preloaded_model = None
        model = self._options.get("model", self._resolve_path(model_settings.path))
        if isinstance(model, str | os.PathLike):
            model_settings = replace(model_settings, path=format_path_or_name(model))
            if (
                Path(model_settings.path).expanduser().is_dir()
            ):  # its stored revision is a digest, not a commit
                model_settings = replace(model_settings, revision="main")
            if model_settings.path.startswith(PRELOADED_NAME_PREFIX):
                raise BenchError(f"{self._run.directory} was run on a loaded model. Pass that as model=.")
        else:
            from cale_bench.engine.loading.preloaded import PreloadedModel

            preloaded_model = PreloadedModel.from_hf_model(model, self._options.get("tokenizer"))
            settings = replace(settings, device=str(preloaded_model.model.device))

        checkpoint = inspect_checkpoint(record.model, model_settings, settings.device, preloaded_model)
        _warn_if_unconfirmed(checkpoint.files.version == record.config.model.revision, "the model's files")
        session = ModelSession(checkpoint, settings, ScorerManager(settings.device))
        if isinstance(self.decoder, WithAmateur):
            name = str(self.decoder.amateur)
            amateur = self._inspect_amateur(name, model_settings, settings)
            _warn_if_unconfirmed(amateur.weights_key == self.decoder.amateur_version, f"the files of {name}")
            session.add_amateurs({name: amateur})
        return session

    def _inspect_amateur(self, name: str, model_settings: ModelSettings, settings: RunSettings) -> Checkpoint:
        """Return the checkpoint of the amateur model `name`, with the main model's `dtype` and `gpus`."""
        resolver = CellResolver(_create_composer(self._options))
        (cell,) = resolver.resolve_cells({"seed": str(settings.seed)})
        default_settings = resolve_default(resolver, cell, "model", self._resolve_path(name)).value
        amateur_settings = replace(default_settings, dtype=model_settings.dtype, gpus=model_settings.gpus)
        return inspect_checkpoint(name, amateur_settings, settings.device)


def load_cell(folder: PathOrName, **options: Unpack[LoadCellOptions]) -> StoredCell:
    """Load the cell whose run.json is in `folder`, a value of the `folder` column that `evaluate` returns."""
    if unknown_keys := options.keys() - LoadCellOptions.__optional_keys__:
        raise make_unknown_name_error("argument", min(unknown_keys), LoadCellOptions.__optional_keys__)
    if "tokenizer" in options and isinstance(options.get("model", ""), str | os.PathLike):
        raise BenchError("tokenizer= is for a loaded model. Pass that as model=, or leave tokenizer= out.")
    directory = Path(folder).expanduser()
    if not (directory / "run.json").is_file():
        raise BenchError(f"there is no run.json in {folder}. Pass the directory of one cell.")
    run = Run.from_directory(directory)
    plugins.unload_modules(_get_config_dir(options))
    winner = _get_winner(run)
    method = _restore_component("method", run, options)
    decoder = _restore_component("decoder", run, options)
    warn_about_edited_modules([method, decoder])
    with _enter_run_directory(run, {"method": type(method), "decoder": type(decoder)}):
        is_confirmed = Variant(method, decoder).cache_key == winner.key
        file_digests = _list_file_digests(method, decoder)
    _warn_if_unconfirmed(is_confirmed, VARIANT_DESCRIPTION)
    return StoredCell(method, decoder, run, options, file_digests if is_confirmed else None)


def answer(folder: PathOrName, questions: InputRows, **options: Unpack[LoadCellOptions]) -> pd.DataFrame:
    """Answer `questions` with the cell stored in `folder`. To load the model only once, use `load_cell`."""
    return load_cell(folder, **options).answer(questions)


def _get_winner(run: Run) -> WinnerRecord:
    if run.record.winner is None:
        raise BenchError(
            f"{run.directory} does not contain its complete fit. Run its command again, which adds it."
        )
    return run.record.winner


def _list_file_digests(*components: Method | Decoder) -> list[dict[str, str]]:
    """Return, for each component, the digests of the files that its settings name."""
    return [get_file_digests(type(component), asdict(component)) for component in components]


def _enter_run_directory(run: Run, classes_by_group: dict[str, type]) -> AbstractContextManager[None]:
    """Change to the directory that `run` was started in, if a setting of a user's class is a relative path.

    Settings are not rewritten to absolute paths, because text such as "train" may match a directory
    by coincidence.
    """
    winner = _get_winner(run)
    settings_by_group = {
        "dataset": run.record.config.dataset.settings,
        "method": winner.method,
        "decoder": winner.decoder,
    }
    run_directory = Path(winner.run_from)
    for cls in classes_by_group.values():
        get_code_version(
            cls
        )  # finds its modules, which sys.path may locate relative to the current directory
    is_needed = run_directory.is_dir() and any(
        has_relative_path(cls, settings_by_group[group], directory)
        for group, cls in classes_by_group.items()
        for directory in (run_directory, Path.cwd())
    )
    return chdir(run_directory) if is_needed else nullcontext()


def _restore_model_settings(run: Run) -> ModelSettings:
    values = run.record.config.model.to_json()
    for key in run.record.config.model.get_undeclared_items():
        del values[key]
    return ModelSettings(**values)


def _restore_component(group: str, run: Run, options: LoadCellOptions) -> Any:
    """Instantiate the run's method or decoder with its stored settings and fitted values."""
    name: str = getattr(run.record, group)
    component_type = _find_component_type(group, name, options)
    derived_names = {
        declared_field.name for declared_field in fields(component_type) if not declared_field.init
    }
    try:
        stored_values = getattr(_get_winner(run), group)
        arguments = {
            key: _convert_lists_to_tuples(value)
            for key, value in stored_values.items()
            if key not in derived_names
        }
        # __post_init__ may open a file that a setting names.
        with _enter_run_directory(run, {group: component_type}):
            return component_type(**arguments)
    except TypeError as error:
        raise BenchError(f"{name} does not accept the settings stored in {run.directory}: {error}") from error


def _find_component_type(group: str, name: str, options: LoadCellOptions) -> type:
    """Look up `name` in `classes`, and then in the config files. An instance's name is "CLASS(SETTINGS)"."""
    composer = _create_composer(options)
    classes_by_name = {cls.__name__: cls for cls in options.get("classes", ())}
    class_name = name.partition("(")[0]
    if class_name in classes_by_name:
        return classes_by_name[class_name]
    if name not in composer.loader.source.list_names(group):
        raise BenchError(
            f"{group}={name} is not built in. Pass its class in classes=[...], or its config_dir=."
        )
    return composer.get_component(group, name).component_type


def _convert_lists_to_tuples(value: Any) -> Any:
    """Restore, recursively, the tuples that JSON stored as lists."""
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


def _create_composer(options: LoadCellOptions) -> Composer:
    return Composer({}, SearchPath(_get_config_dir(options)))


def _get_config_dir(options: LoadCellOptions) -> Path | None:
    return Path(options["config_dir"]) if "config_dir" in options else None


def _warn_if_unconfirmed(is_confirmed: bool, description: str) -> None:
    if not is_confirmed:
        warnings.warn(f"{description} cannot be confirmed as what this cell was scored with.", stacklevel=3)
