"""Loads the one checkpoint that is trusted in PyTorch's legacy (non-zip) format.

torch 2.16 reads that format only with weights_only=False, which executes any code in the file.
`from_pretrained` does not pass that option on to torch.load in transformers 5.27.
"""

import hashlib
from io import BytesIO
from pathlib import Path
from typing import Any

from cale_bench.utils.errors import BenchError

# pytorch_model.bin of microsoft/deberta-xlarge-mnli, at the commit in encoders.PINNED_REVISIONS
TRUSTED_SHA256 = "60a1cac3b855e6994dd09daee5f697bd13f34bc1bada78d60844574872b092c3"


def load_state_dict(path: Path) -> dict[str, Any]:
    """Unpickle `path` if its digest is TRUSTED_SHA256, and otherwise raise a BenchError.

    The file is read once, so the bytes that are unpickled are the bytes that were hashed.
    """
    import torch

    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != TRUSTED_SHA256:
        raise BenchError(
            f"{path.name} no longer has the trusted SHA-256, so it was not loaded. Restore {path}."
        )
    state_dict: dict[str, Any] = torch.load(BytesIO(content), map_location="cpu", weights_only=False)
    return state_dict
