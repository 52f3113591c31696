"""`apply`: runs a Hugging Face model under a method, outside the engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cale_bench.api.inputs import format_component_override, format_setting
from cale_bench.config.cells import CellResolver
from cale_bench.config.composer import Composer
from cale_bench.core.fitted_fields import list_fitted_field_names
from cale_bench.methods.base import LayerMethod, Method, build_edit
from cale_bench.utils.errors import BenchError


@contextmanager
def apply[HFModel](model: HFModel, method: str | Method, /, **settings: object) -> Iterator[HFModel]:
    """Apply `method` to a transformers `model` inside the context, and restore the model on exit.

    `method` is a name from `cale-bench list` or an instance. `settings` override its fields: `layer=10`.
    """
    from cale_bench.engine.hf_hooks import apply_edit
    from cale_bench.engine.loading.preloaded import wrap_hf_model

    wrapped_model = wrap_hf_model(model)
    configured_method = _configure_method(method, settings)
    _require_fitted_method(configured_method)
    if reason := configured_method.get_unsupported_reason(wrapped_model.shape):
        raise BenchError(reason)
    edit = build_edit(configured_method.resolve_defaults(wrapped_model.shape, ""), wrapped_model)
    with apply_edit(wrapped_model, edit):
        yield model


def _configure_method(method: str | Method, settings: dict[str, Any]) -> Method:
    """Resolve `method` and `settings` as the command line would. Raise BenchError for a sweep or `tune:`."""
    name, instances = format_component_override("method", [method])
    overrides = {"method": name} | {f"method.{key}": format_setting(value) for key, value in settings.items()}
    composer = Composer(overrides, instances={"method": instances})
    cells = CellResolver(composer).resolve_cells(overrides)
    method_config = cells[0].components["method"]
    if len(cells) > 1 or method_config.tuned_values:
        raise BenchError("apply takes one value for each setting. Compare values with evaluate.")
    configured_method: Method = method_config.value
    return configured_method


def _require_fitted_method(method: Method) -> None:
    hint = "Run evaluate, and apply load_cell(folder).method"
    if isinstance(method, LayerMethod) and not isinstance(method.layer, int):
        raise BenchError(f"layer={method.layer} has to be fitted. {hint}, or pass layer=N.")
    if method.get_search_grid() or not all(getattr(method, name) for name in list_fitted_field_names(method)):
        raise BenchError(f"{type(method).__name__} has to be fitted. {hint}.")
