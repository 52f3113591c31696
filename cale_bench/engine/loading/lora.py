"""Merges a LoRA adapter into its base model, so that methods and optimized layers use plain weights."""

import re
import warnings
from importlib.util import find_spec
from typing import Any

from safetensors import SafetensorError
from torch import nn

from cale_bench.models import weight_checks
from cale_bench.models.files import ADAPTER_WEIGHTS, ModelFiles
from cale_bench.utils.errors import BenchError, is_out_of_memory, summarize_error


def require_peft(adapter: ModelFiles) -> None:
    if not find_spec("peft"):
        raise BenchError(f"{adapter.path} is a LoRA adapter, which needs peft. Run `pip install peft`.")


def merge_adapter(hf_model: Any, adapter: ModelFiles) -> Any:
    """Return the transformers model with `adapter` merged into its weights. This modifies `hf_model`."""
    from peft import PeftModel

    try:
        headers = weight_checks.read_headers(adapter.path, [adapter.directory / ADAPTER_WEIGHTS])
        weight_checks.check_dtypes(adapter.path, headers)
        with warnings.catch_warnings(action="ignore"):  # peft's warnings concern saving and training
            peft_model = PeftModel.from_pretrained(
                hf_model, adapter.directory, torch_device="cpu", strict_adapter_check="error"
            )
            _untie_adapted_embeddings(hf_model)
            return peft_model.merge_and_unload()
    except (KeyError, RuntimeError, TypeError, ValueError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise BenchError(
            f"could not merge the adapter {adapter.path} into its base model: {_describe_error(error)}. "
            "Check the base model in its adapter_config.json, or merge it with peft and specify the result."
        ) from error


def _untie_adapted_embeddings(hf_model: Any) -> None:
    """Copy the weight of each embedding layer that has an adapter. A merge would also change a tied layer."""
    from peft.tuners.lora import LoraLayer

    for layer in (hf_model.get_input_embeddings(), hf_model.get_output_embeddings()):
        if isinstance(layer, LoraLayer):
            base_layer: Any = layer.get_base_layer()
            base_layer.weight = nn.Parameter(base_layer.weight.detach().clone())


def _describe_error(error: Exception) -> str:
    """Return one line about the first invalid tensor. peft and torch list all of them, over many lines."""
    message = str(error)
    if match := re.search(r"size mismatch for (\S+): .*?(\[[\d, ]*\]).*?(\[[\d, ]*\])", message):
        return f"{match[1]} has shape {match[2]} in the adapter, but {match[3]} in the model"
    if match := re.search(r"unexpected adapter keys: \['([^']+)'", message):
        return f"the weight {match[1]} matches no layer and would be unused"
    if match := re.search(r"missing adapter keys: \['([^']+)'", message):
        return f"missing adapter keys, such as {match[1]}"
    return summarize_error(error).removesuffix(".")
