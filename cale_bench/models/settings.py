"""The `model.*` settings. They are a separate module so that config composition imports no hub client."""

from dataclasses import dataclass
from typing import Literal

from cale_bench.utils.errors import require_positive


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    path: str  # a hub id or a local directory
    revision: str = "main"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"  # no float16: CaLE's scaling overflows it
    chat: bool | Literal["auto"] = "auto"
    amateur: str | None = None  # the default smaller model for contrastive decoders
    gpus: int = 1  # the maximum number of GPUs for one copy of the model

    def __post_init__(self) -> None:
        require_positive("model", self, "gpus")
