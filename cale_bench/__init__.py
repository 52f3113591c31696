"""Measures whether an inference-time method makes a language model follow its context.

This module exports the public API, which docs/python-api.md and docs/extending.md describe.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from cale_bench.decoders.base import Branch, Decoder, Setup
from cale_bench.engine.edits import Edit, Site, State
from cale_bench.methods.base import LayerMethod, Method
from cale_bench.models.hub import limit_hub_timeouts
from cale_bench.utils.errors import BenchError

if TYPE_CHECKING:
    from cale_bench.api.apply_method import apply
    from cale_bench.api.evaluation import evaluate
    from cale_bench.api.stored_cell import answer, load_cell
    from cale_bench.engine.model import Model

__all__ = [
    "BenchError",
    "Branch",
    "Decoder",
    "Edit",
    "LayerMethod",
    "Method",
    "Model",
    "Setup",
    "Site",
    "State",
    "answer",
    "apply",
    "evaluate",
    "load_cell",
]

_MODULE_BY_LAZY_NAME = {
    "Model": "cale_bench.engine.model",
    "answer": "cale_bench.api.stored_cell",
    "apply": "cale_bench.api.apply_method",
    "evaluate": "cale_bench.api.evaluation",
    "load_cell": "cale_bench.api.stored_cell",
}

limit_hub_timeouts()  # runs before huggingface_hub reads the timeouts, since no import above loads it

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import `Model` and the API functions lazily, so that the CLI starts without pandas or torch."""
        if name not in _MODULE_BY_LAZY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULE_BY_LAZY_NAME[name]), name)
