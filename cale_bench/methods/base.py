"""The base classes of methods. A method changes the forward pass by returning an `Edit`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from cale_bench.core.fit import Fittable
from cale_bench.engine.architectures import Shape
from cale_bench.engine.edits import Edit
from cale_bench.utils.errors import BenchError

if TYPE_CHECKING:
    from cale_bench.engine.model import Model


@dataclass(frozen=True, kw_only=True)
class Method(Fittable):
    """The base class of methods, and `method=none`, which leaves the model unmodified.

    The dataclass fields of a subclass are its settings.
    """

    cache_id = "Method"
    # Increase this when a change to the class alters outputs, so that stored rows are not reused.
    version: ClassVar[int] = 1
    # The settings whose defaults are assumptions, because the paper gives no value.
    assumed_settings: ClassVar[tuple[str, ...]] = ()
    # If False, one search runs under greedy decoding, and every decoder uses its result.
    tunes_per_decoder: ClassVar[bool] = False

    def get_search_grid(self) -> dict[str, tuple[Any, ...]]:
        """Return the candidate values of each setting that is searched without `tune:`."""
        return {}

    @property
    def exit(self) -> int | None:
        """The last block to run. None if no block is skipped, or if the layer is not selected yet."""
        return None

    def get_unsupported_reason(self, shape: Shape) -> str | None:
        """Return why no settings can make the method work on a model of `shape`, or None if it works."""
        return None

    def resolve_defaults(self, shape: Shape, benchmark: str) -> Self:
        """Return a copy with the defaults that depend on the model or on `benchmark`.

        Raise `BenchError` if a setting is invalid for a model of `shape`.
        """
        return self

    def edit(self, model: Model) -> Edit:
        """Return the hooks that apply the method to `model`."""
        return Edit()


@dataclass(frozen=True, kw_only=True)
class LayerMethod(Method):
    """A method that acts at one block. If `layer` names a selection rule, the fit sets it to an index."""

    cache_id = "LayerMethod"

    layer: int | Literal["supervised", "unsupervised", "paper_sup", "paper_unsup"]

    @property
    def block(self) -> int:
        """The 0-based index of the selected block."""
        assert isinstance(self.layer, int), f"layer={self.layer} has not been resolved to a block index"
        return self.layer

    def resolve_defaults(self, shape: Shape, benchmark: str) -> Self:
        if isinstance(self.layer, int) and not 0 <= self.layer < shape.depth:
            raise BenchError(f"method.layer={self.layer}, but this model has layers 0-{shape.depth - 1}.")
        return self


def build_edit(method: Method, model: Model) -> Edit:
    """Call `method.edit` and validate its result."""
    edit = method.edit(model)
    if not isinstance(edit, Edit):
        raise BenchError(f"{type(method).__name__}.edit must return an Edit, such as Edit(hooks).")
    return edit
