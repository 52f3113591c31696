"""Loads models onto several simulated GPUs, through the real code of transformers and accelerate."""

from collections import Counter
from functools import cache, partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cale_bench import BenchError, apply
from cale_bench.engine.budget import KV_MEMORY_FRACTION
from cale_bench.engine.checkpoint import inspect_checkpoint
from cale_bench.engine.devices.device_map import infer_device_map
from cale_bench.engine.kv_cache import get_slot_bytes
from cale_bench.engine.loading.loader import load_model
from cale_bench.engine.loading.preloaded import PreloadedModel
from cale_bench.engine.model import Model
from cale_bench.models.files import ModelFiles
from cale_bench.models.settings import ModelSettings
from cale_bench.runner import inference
from tests.api.test_apply import generate_with_hf
from tests.support.builders import (
    build_component,
    compute_next_token_log_probs,
    create_fitted_iti,
    create_random_hf_model,
    create_tiny_hf_model,
    get_tiny_model,
    read_stored_cells,
)
from tests.support.lora_adapters import save_adapter
from tests.support.paths import REPOSITORY_ROOT
from tests.support.simulated_gpus import simulate_gpus
from tests.support.tiny_checkpoints import TOKENIZER_VOCABULARY_SIZE, save_checkpoint_with_tokenizer

GIB = 2**30
SUFFICIENT_FREE_BYTES = [2**24] * 4
PERFORMANCE_PAGE = (REPOSITORY_ROOT / "docs" / "performance.md").read_text()
DEVICE_MAP = {
    **{f"model.layers.{block}": gpu_index for block, gpu_index in enumerate((1, 2, 2, 3))},
    "model.embed_tokens": 0,
    "model.rotary_emb": 2,
    "model.norm": 3,
    "lm_head": 1,
}
LLAMA3_DIMENSIONS = {
    "70b": {
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "num_attention_heads": 64,
        "intermediate_size": 28_672,
    },
    "8b": {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "intermediate_size": 14_336,
    },
}
load_hf_model = partial(AutoModelForCausalLM.from_pretrained, use_kernels=False)


def load_on_device(directory, device, max_gpu_count=1):
    settings = ModelSettings(path=str(directory), dtype="float32", gpus=max_gpu_count)
    model, _ = load_model(inspect_checkpoint("tiny", settings, "cpu"), device)
    return model


def assert_sharded_model_matches_cpu(monkeypatch, directory):
    """Load the checkpoint onto three GPUs, compare its output with the CPU's, and return the model."""
    expected = compute_next_token_log_probs(load_on_device(directory, "cpu"))
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES):
        model = load_on_device(directory, "cuda", max_gpu_count=3)
        assert len(model.shards) > 1
        torch.testing.assert_close(compute_next_token_log_probs(model).cpu(), expected, atol=1e-3, rtol=0)
        return model


def create_deep_hf_model(architecture, **overrides):
    return create_tiny_hf_model(
        architecture, vocab_size=TOKENIZER_VOCABULARY_SIZE, num_hidden_layers=12, **overrides
    )


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama3", "gpt2", "gpt_neox", "phi3"])
def test_sharded_model_matches_cpu_and_keeps_weights_tied(
    monkeypatch, tiny_model_directory, tmp_path, architecture
):
    hf_model = create_deep_hf_model(architecture)
    directory = save_checkpoint_with_tokenizer(hf_model, tiny_model_directory, tmp_path / architecture)
    model = assert_sharded_model_matches_cpu(monkeypatch, directory)
    is_tied = model.lm_head.weight is model.hf_model.get_input_embeddings().weight
    assert is_tied == (architecture == "gpt2")


@pytest.mark.slow
def test_device_map_uses_the_module_paths_of_a_multimodal_model(monkeypatch, tiny_model_directory, tmp_path):
    config = AutoConfig.for_model(
        "gemma3",
        text_config=create_deep_hf_model("gemma3").config.to_dict(),
        vision_config={
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        },
    )
    hf_model = create_random_hf_model(config)
    directory = save_checkpoint_with_tokenizer(hf_model, tiny_model_directory, tmp_path / "multimodal")
    assert_sharded_model_matches_cpu(monkeypatch, directory)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("settings", [{}, {"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_adapter_is_merged_into_a_sharded_model(monkeypatch, tiny_model_directory, tmp_path, settings):
    hf_model = create_deep_hf_model("llama3", tie_word_embeddings=True)
    base_directory = save_checkpoint_with_tokenizer(hf_model, tiny_model_directory, tmp_path / "base")
    save_adapter(base_directory, tmp_path / "lora", **settings)
    assert_sharded_model_matches_cpu(monkeypatch, tmp_path / "lora")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "max_gpu_count", "expected_indices"),
    [("cuda", 2, {0, 1}), ("cuda:2", 9, {2, 3}), ("cuda:3", 2, {3}), ("cuda:1", 1, {1}), ("cpu", 4, {None})],
)
def test_model_uses_consecutive_gpus_from_device(
    monkeypatch, tiny_model_directory, device, max_gpu_count, expected_indices
):
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES):
        monkeypatch.setattr("cale_bench.engine.layers.optimized.can_pack_weights", lambda *_: False)
        model = load_on_device(tiny_model_directory, device, max_gpu_count)
    assert {model_device.index for model_device in model.devices} == expected_indices
    assert hasattr(model.hf_model, "hf_device_map") == (len(expected_indices) > 1)


def test_weights_load_directly_onto_a_single_gpu(monkeypatch, tiny_model_directory):
    devices = set()
    from_pretrained = AutoModelForCausalLM.from_pretrained

    def record_devices(*arguments, **options):
        hf_model, loading_info = from_pretrained(*arguments, **options)
        devices.update(tensor.device for tensor in (*hf_model.parameters(), *hf_model.buffers()))
        return hf_model, loading_info

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", record_devices)
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES):
        load_on_device(tiny_model_directory, "cuda:1")
    assert devices == {torch.device("cuda:1")}


@pytest.mark.parametrize(
    ("max_gpu_count", "cause"), [(1, r"cuda has 100\.0 kB free"), (2, r"cuda:1 has 90\.0 kB free")]
)
def test_weights_that_exceed_free_memory_are_not_fetched(
    monkeypatch, tiny_model_directory, max_gpu_count, cause
):
    monkeypatch.delattr(ModelFiles, "fetch_weights")
    with (
        simulate_gpus(monkeypatch, [100 * 2**10, 90 * 2**10, GIB]),
        pytest.raises(BenchError, match=rf"needs 271\.1 kB .*{cause}\. Use more GPUs with model\.gpus="),
    ):
        load_on_device(tiny_model_directory, "cuda", max_gpu_count)


@pytest.mark.slow
def test_sharded_model_and_amateur_produce_the_same_fits_and_samples(
    chat_cli, tiny_model_directory, tmp_path, monkeypatch
):
    settings = ["dataset=demo", "dataset.max_new_tokens=3", "limit=2", "validation=5", "model.gpus=3"]
    settings += ["method=ircan,iti", "method.steps=2", "method.neurons=4", "method.boost=5", "method.heads=4"]
    settings += ["decoder=decore_entropy_lite", f"decoder.amateur={tiny_model_directory}"]
    settings += ["decoder.max_length=20", "decoder.needles=1", "decoder.lengths=1", "decoder.depths=1"]
    chat_cli(*settings, "out=expected")
    models = []

    def load_on_gpus(checkpoint, device):
        model, tokenizer = load_model(checkpoint, "cuda")
        models.append(model)
        return model, tokenizer

    monkeypatch.setattr(inference, "load_model", load_on_gpus)
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES):
        chat_cli(*settings)
    assert [len(model.shards) > 1 for model in models] == [True, True]
    expected_cells = read_stored_cells(tmp_path / "expected")
    actual_cells = read_stored_cells(tmp_path / "runs")
    assert {"iti+decore_entropy_lite", "ircan+decore_entropy_lite"} <= expected_cells.keys()
    for name, (expected_record, expected_samples) in expected_cells.items():
        record, samples = actual_cells[name]
        assert record["fit"] == expected_record["fit"]
        assert samples == expected_samples


def test_preloaded_sharded_model_has_the_same_version_and_output(monkeypatch, tiny_model_directory):
    settings = ModelSettings(path=str(tiny_model_directory), dtype="float32")
    checkpoint = inspect_checkpoint("tiny", settings, "cpu")
    unsharded = PreloadedModel.from_hf_model(load_hf_model(tiny_model_directory))
    method = build_component("method", "cale_r", layer=0, span=3)
    expected = compute_next_token_log_probs(unsharded.model, method.edit(unsharded.model))
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES):
        hf_model = load_hf_model(tiny_model_directory, device_map=DEVICE_MAP)
        sharded = PreloadedModel.from_hf_model(hf_model)
        model, _ = sharded.prepare_model(checkpoint)
        actual = compute_next_token_log_probs(model, method.edit(model)).cpu()
        assert (sharded.path, sharded.version) == (unsharded.path, unsharded.version)
        # accelerate's wrapper is not a user modification, but replacing it or the function that it wraps is.
        for attribute in ("_old_forward", "forward"):
            with monkeypatch.context() as patch:
                patch.setattr(model.blocks[1], attribute, lambda *_: None)
                assert PreloadedModel.from_hf_model(hf_model).path.endswith("-altered")
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_apply_supports_a_device_map(monkeypatch, tiny_model_directory):
    methods = [
        build_component("method", "cale_r", layer=0, span=3, positions="last"),
        build_component("method", "early_exit", layer=1),
        build_component("method", "dco", beta=3, tau=0.2, start=0, end=4, anchor="plain"),
        create_fitted_iti(get_tiny_model("llama3"), strength=50),
    ]

    def generate_with_methods(**options):
        hf_model = load_hf_model(tiny_model_directory, attn_implementation="eager", **options)
        outputs = []
        for method in methods:
            with apply(hf_model, method):
                outputs.append(generate_with_hf(hf_model))
        return outputs

    expected = generate_with_methods()
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES):
        assert generate_with_methods(device_map=DEVICE_MAP) == expected


def test_offloaded_weights_are_rejected(tiny_model_directory, tmp_path):
    device_map = dict.fromkeys(DEVICE_MAP, "cpu") | {"model.layers.3": "disk"}
    hf_model = load_hf_model(tiny_model_directory, device_map=device_map, offload_folder=tmp_path)
    with pytest.raises(BenchError, match="offloads weights"):
        PreloadedModel.from_hf_model(hf_model)
    with pytest.raises(BenchError, match="offloads weights"), apply(hf_model, "cale_a", layer=1):
        pass


def test_split_block_and_missing_device_map_are_rejected(monkeypatch, tiny_model_directory):
    with simulate_gpus(monkeypatch, SUFFICIENT_FREE_BYTES):
        hf_model = load_hf_model(tiny_model_directory, device_map=DEVICE_MAP)
        hf_model.model.layers[2].mlp.to("cuda:3")
        with pytest.raises(BenchError, match="splits block 2"):
            PreloadedModel.from_hf_model(hf_model)
        del hf_model.hf_device_map
        with pytest.raises(BenchError, match="split it with a device_map"):
            PreloadedModel.from_hf_model(hf_model)


@cache
def get_meta_llama3(size):
    """Return Llama 3 of `size` "70b" or "8b", in bfloat16 on the meta device."""
    config = AutoConfig.for_model(
        "llama", **LLAMA3_DIMENSIONS[size], num_key_value_heads=8, vocab_size=128_256
    )
    with torch.device("meta"):
        return Model(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))


def count_weight_bytes(module):
    return sum(parameter.nbytes for parameter in module.parameters())


def allocate_model(model, free_bytes):
    """Subtract the model's weights from `free_bytes`, and return the number of blocks on each GPU."""
    device_map = infer_device_map(model.hf_model, free_bytes)
    for path, index in device_map.items():
        free_bytes[torch.device("cuda", index)] -= count_weight_bytes(model.hf_model.get_submodule(path))
    return Counter(torch.device("cuda", device_map[f"model.layers.{block}"]) for block in range(model.depth))


def create_free_bytes(sizes_in_gib):
    return {torch.device("cuda", index): size * GIB for index, size in enumerate(sizes_in_gib)}


def test_docs_match_the_sizes_of_llama3_70b_and_its_amateur():
    large_model = get_meta_llama3("70b")
    amateur = get_meta_llama3("8b")
    for format_cell in [
        lambda model: f"{model.block_parameter_count // model.depth:,}",
        lambda model: f"{model.hf_model.num_parameters():,}",
        lambda model: f"{count_weight_bytes(model.hf_model) / GIB:.1f} GiB",
        lambda model: f"{model.depth * get_slot_bytes(model) // 2**10} KiB",
    ]:
        assert f"| {format_cell(large_model)} | {format_cell(amateur)} |" in PERFORMANCE_PAGE
    gram_bytes = large_model.heads * large_model.head_dim**2 * 4
    assert f"{gram_bytes // 2**20} MiB a block, and {50 * gram_bytes // 2**20} MiB" in PERFORMANCE_PAGE
    preset = build_component("model", "llama3-70b-instruct")
    assert (preset.gpus, preset.amateur, amateur.depth) == (4, "llama3-8b-instruct", 32)


@pytest.mark.slow
@pytest.mark.parametrize(("gpu_count", "size_in_gib"), [(4, 79), (2, 79), (2, 139), (8, 39), (4, 39)])
def test_docs_match_the_kv_cache_capacity_of_llama3_70b(gpu_count, size_in_gib):
    free_bytes = create_free_bytes([size_in_gib] * gpu_count)
    block_counts = Counter()
    cells = [f"{gpu_count} x {size_in_gib} GiB"]
    for model in (get_meta_llama3("70b"), get_meta_llama3("8b")):  # alone, then with the amateur
        block_counts += allocate_model(model, free_bytes)
        assert len(block_counts) == gpu_count
        token_capacity = min(
            KV_MEMORY_FRACTION * free_bytes[device] / (block_count * get_slot_bytes(model))
            for device, block_count in block_counts.items()
        )
        cells.append(f"{token_capacity // 1000 * 1000:,.0f}")
    assert f"| {' | '.join(cells)} |" in PERFORMANCE_PAGE


def test_block_counts_are_proportional_to_free_memory():
    block_counts = allocate_model(get_meta_llama3("70b"), create_free_bytes([79, 79, 40, 79]))
    assert list(block_counts.values()) == pytest.approx([22, 23, 12, 23], abs=1)


def test_model_that_does_not_fit_is_not_offloaded():
    assert infer_device_map(get_meta_llama3("70b").hf_model, create_free_bytes([39, 39, 39])) is None
