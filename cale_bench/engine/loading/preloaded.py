"""Wraps a transformers model that the caller has loaded. It is not copied, so its layers are not replaced."""

import shutil
import uuid
import weakref
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Literal, Self

import torch
from transformers import AutoTokenizer, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from cale_bench.engine.checkpoint import Checkpoint
from cale_bench.engine.loading import parity_check
from cale_bench.engine.loading.fast_path_checks import verify_fast_paths
from cale_bench.engine.loading.loader import get_eos_ids, load_hf_tokenizer
from cale_bench.engine.model import Model, get_linear_weight
from cale_bench.engine.tokenization.checks import check_embedding_padding
from cale_bench.engine.tokenization.tokenizer import Tokenizer
from cale_bench.models.files import PRELOADED_NAME_PREFIX, ModelFiles
from cale_bench.utils.errors import BenchError, summarize_error
from cale_bench.utils.hashing import compute_digest, compute_file_digest


def wrap_hf_model(hf_model: Any) -> Model:
    """Return a Model for `hf_model`. Raise BenchError unless it is a causal LM without peft or offloading."""
    modules = list(hf_model.modules()) if hasattr(hf_model, "modules") else []
    if any(type(module).__module__.startswith("peft.") for module in modules):
        raise BenchError("the model has peft's layers. Merge them first, with PeftModel.merge_and_unload().")
    if not isinstance(hf_model, PreTrainedModel) or hf_model.get_output_embeddings() is None:
        raise BenchError(
            f"a {type(hf_model).__name__} is not a transformers causal language model. "
            "Load it with AutoModelForCausalLM."
        )
    if any(_is_offloaded(module) for module in modules):
        raise BenchError(
            "the model's device_map offloads weights to the CPU or a disk. Load all of it onto GPUs, "
            "or pass its name and set model.gpus=."
        )
    return Model(hf_model)


def _is_offloaded(module: Any) -> bool:
    accelerate_hook = getattr(module, "_hf_hook", None)
    return bool(getattr(accelerate_hook, "offload", False))


@dataclass(frozen=True)
class PreloadedModel(ModelFiles):
    """A model in memory. Its `directory` is temporary, and contains only the config and the tokenizer."""

    model: Model = field(compare=False, kw_only=True)

    @classmethod
    def from_hf_model(cls, hf_model: Any, tokenizer: Any = None) -> Self:
        """Validate `hf_model` and compute its version. `tokenizer` defaults to that of `name_or_path`."""
        model = wrap_hf_model(hf_model)
        directory = Path(mkdtemp(prefix="cale-bench-"))
        weakref.finalize(model, shutil.rmtree, directory, ignore_errors=True)
        _check_dtype_device_and_mode(model)
        _check_config_sizes(model)
        _check_dequantised(model)
        hf_model.config.save_pretrained(directory)
        (tokenizer or _load_default_tokenizer(hf_model)).save_pretrained(directory)
        file_digests = [
            (path.name, compute_file_digest(path)) for path in sorted(directory.iterdir()) if path.is_file()
        ]
        name = PRELOADED_NAME_PREFIX + (Path(hf_model.name_or_path).name or hf_model.config.model_type)
        if _has_user_modifications(hf_model):
            name += "-altered"
            weights_version = uuid.uuid4().hex  # their effect is unknown, so no stored row may be reused
        else:
            weights_version = _hash_weights(hf_model)
        return cls(
            path=name,
            directory=directory,
            version=compute_digest(file_digests, get_eos_ids(hf_model), weights_version),
            is_on_hub=False,
            weight_file_names=(),
            model=model,
        )

    @property
    def dtype(self) -> Literal["float32", "bfloat16"]:
        return "float32" if self.model.dtype == torch.float32 else "bfloat16"

    def prepare_model(self, checkpoint: Checkpoint) -> tuple[Model, Tokenizer]:
        """Run the load-time checks of `loader.load_model`, and return the model and its tokenizer."""
        hf_tokenizer = load_hf_tokenizer(checkpoint)
        check_embedding_padding(checkpoint, hf_tokenizer)
        tokenizer = Tokenizer(hf_tokenizer, checkpoint.chat, get_eos_ids(self.model.hf_model))
        verify_fast_paths(self.model)
        sequences = [tokenizer.encode_plain(text) for text in parity_check.SAMPLE_TEXTS]
        parity_check.ParityCheck(self.model, sequences).verify_engine()
        return self.model, tokenizer


def _check_dtype_device_and_mode(model: Model) -> None:
    """Raise BenchError unless the model has one supported dtype and a valid placement, in eval mode."""
    hf_model = model.hf_model
    dtype_device_pairs = {(parameter.dtype, parameter.device) for parameter in hf_model.parameters()}
    dtypes = {dtype for dtype, _ in dtype_device_pairs}
    devices = {device for _, device in dtype_device_pairs}
    has_valid_placement = len(devices) == 1 or hasattr(hf_model, "hf_device_map")
    if not has_valid_placement or dtypes not in ({torch.float32}, {torch.bfloat16}):
        description = ", ".join(sorted(f"{dtype} on {device}" for dtype, device in dtype_device_pairs))
        raise BenchError(
            f"the model's parameters are {description}. Put it on one device, in bfloat16 or float32, "
            "or split it with a device_map."
        )
    for index, block in enumerate(model.blocks):
        if len({parameter.device for parameter in block.parameters()}) > 1:
            raise BenchError(f"the model's device_map splits block {index}. Keep each block on one device.")
    if hf_model.device.type not in ("cpu", "cuda"):
        raise BenchError(f"the model is on {hf_model.device}. Move it to a CPU or a CUDA device.")
    if any(module.training for module in hf_model.modules()):
        raise BenchError("the model is in training mode, which enables dropout. Call model.eval() first.")


def _check_config_sizes(model: Model) -> None:
    """Raise BenchError if the blocks or embeddings were replaced without an update to the config."""
    config = model.config
    hf_model = model.hf_model
    if model.depth != config.num_hidden_layers:
        raise BenchError(
            f"the model has {model.depth} blocks, but config.{model.architecture.depth_key}="
            f"{config.num_hidden_layers}. Correct the config, or remove the unused blocks."
        )
    layers = {"input": hf_model.get_input_embeddings(), "output": hf_model.get_output_embeddings()}
    for name, layer in layers.items():
        if len(layer.weight) != config.vocab_size:
            raise BenchError(
                f"the model's {name} embeddings have {len(layer.weight)} rows, but config.vocab_size="
                f"{config.vocab_size}. Call resize_token_embeddings, which updates both and the config."
            )


def _check_dequantised(model: Model) -> None:
    """Raise BenchError for int8 weights that from_pretrained cast to floats, discarding their scales."""
    for index, block in enumerate(model.blocks):
        for path in (model.architecture.output_projection, model.architecture.down_projection):
            layer = block.get_submodule(path)
            if not isinstance(layer, torch.nn.Linear | Conv1D):
                continue
            weight = get_linear_weight(layer)
            if weight.abs().max() >= torch.iinfo(torch.int8).max and torch.equal(weight, weight.round()):
                raise BenchError(
                    f"{path}.weight of block {index} holds only integers, so the model was loaded from "
                    "quantised weights without their scales. Load the unquantised checkpoint."
                )


def _load_default_tokenizer(hf_model: Any) -> Any:
    try:
        return AutoTokenizer.from_pretrained(hf_model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise BenchError(
            f"found no tokenizer for the model ({summarize_error(error)}). Pass tokenizer=."
        ) from error


def _has_user_modifications(hf_model: Any) -> bool:
    """Return whether a module has a replaced `forward`, or a class or hook from the caller's code."""
    for module in hf_model.modules():
        if "forward" in vars(module) and not _has_only_device_alignment_hook(module):
            return True
        definitions = (type(module), *module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if not all(_is_library_code(definition) for definition in definitions):
            return True
    return False


def _is_library_code(definition: object) -> bool:
    return getattr(definition, "__module__", "").startswith(("torch.", "transformers."))


def _has_only_device_alignment_hook(module: Any) -> bool:
    """Return whether `forward` is only wrapped by accelerate, to move its arguments for a device_map."""
    return (
        type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook"
        and getattr(getattr(module.forward, "func", None), "__module__", "") == "accelerate.hooks"
        and getattr(module._old_forward, "__func__", None) is type(module).forward
    )


def _hash_weights(hf_model: Any) -> str:
    digest = sha256()
    for name, tensor in hf_model.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
