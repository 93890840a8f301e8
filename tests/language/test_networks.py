"""Every runtime against transformers in float32, on small random models."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from fairdraw.errors import UserError
from fairdraw.files.adapters import Adapter, Factors
from fairdraw.files.weights import list_weights
from fairdraw.language.cpu.runtime import CpuLlama
from fairdraw.language.interface import Extension
from fairdraw.language.llama import Llama
from fairdraw.language.llama_weights import LlamaWeights
from fairdraw.language.networks import load_network, read_config
from fairdraw.language.stock import loading
from fairdraw.language.stock.pooled import PooledModel
from fairdraw.language.stock.separate import SeparateModel
from fairdraw.training.devices import choose_device

TEXTS = np.random.default_rng(0).integers(0, 280, (2, 300)).tolist()
LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
}  # fmt: skip
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
CPU = torch.device("cpu")


def load(folder, weights="stored"):
    return load_network(str(folder), folder, "cpu", weights)


def distance(folder, tokens, logits):
    """The largest total variation from transformers, over the last positions of `tokens`."""
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        wanted = stock(torch.tensor([tokens])).logits[0, -len(logits) :].softmax(-1)
    return (wanted - torch.tensor(logits).softmax(-1)).abs().sum(-1).max().item() / 2


def read_in_pieces(network):
    """Both texts side by side, in uneven pieces, with wrong tokens read and taken back between."""
    caches, found, start = [network.open(320) for _ in TEXTS], [[], []], 0
    for size in (1, 130, 2, 3, 4, 5, 6, 7, 13, 1, 128):
        parts = [
            Extension(c, text[start : start + size], size)
            for c, text in zip(caches, TEXTS, strict=True)
        ]
        for own, logits in zip(found, network.extend(parts), strict=True):
            own.append(logits)
        start += size
        network.extend([Extension(caches[1], [7] * 9, 0)])
        caches[1].rewind(start)
    return [np.concatenate(own) for own in found]


@pytest.mark.parametrize(
    ("runtime", "kind", "changes"),
    [
        (CpuLlama, "llama", {}),
        (CpuLlama, "llama", {"tie_word_embeddings": True, "dtype": "float16", "shard": "100KB"}),
        (CpuLlama, "llama", {"attention_bias": True, "mlp_bias": True, "dtype": "float32"}),
        (CpuLlama, "llama", {"rope_parameters": LLAMA3, "num_key_value_heads": 4}),
        (CpuLlama, "llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        (CpuLlama, "mistral", {"sliding_window": 20, "num_key_value_heads": 1}),
        (CpuLlama, "qwen2", WINDOW),
        (CpuLlama, "qwen3", {"head_dim": 128}),
        (PooledModel, "qwen2", {"rope_parameters": YARN}),
        (PooledModel, "llama", {"hidden_act": "gelu"}),
        (PooledModel, "gpt2", {}),
        (PooledModel, "gpt_neox", {"hidden_size": 128}),
        (SeparateModel, "mistral", {"sliding_window": 20, "hidden_act": "gelu"}),
        (SeparateModel, "gemma2", {"sliding_window": 20, "head_dim": 16}),
        (SeparateModel, "bloom", {}),
    ],
)
def test_logits_agree_with_transformers(text_checkpoint, runtime, kind, changes):
    network = load(folder := text_checkpoint(kind, **changes))
    assert type(network) is runtime
    for tokens, logits in zip(TEXTS, read_in_pieces(network), strict=True):
        assert distance(folder, tokens, logits) < 1e-4


@pytest.mark.parametrize(
    ("kind", "changes", "weights"),
    [
        ("llama", {}, "stored"),
        ("mistral", {"sliding_window": 20}, "stored"),
        ("llama", {"intermediate_size": 600}, "int8"),
    ],
)
def test_the_fast_path_gives_the_same_bits_however_tokens_are_grouped(
    text_checkpoint, kind, changes, weights
):
    network = load(text_checkpoint(kind, **changes), weights)
    cache = network.open(300)
    singly = [network.extend([Extension(cache, [token], 1)])[0] for token in TEXTS[1]]
    assert np.array_equal(np.concatenate(singly), read_in_pieces(network)[1])


def test_older_configurations_spell_their_rotary_settings_apart(text_checkpoint):
    folder = text_checkpoint(rope_parameters=LLAMA3)
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (folder / "config.json").write_text(json.dumps(config))
    assert distance(folder, TEXTS[0], read_in_pieces(load(folder))[0]) < 1e-4


def test_int8_is_near_and_not_equal(llama, text_checkpoint):
    assert 1e-4 < distance(llama, TEXTS[0], read_in_pieces(load(llama, "int8"))[0]) < 0.1
    with pytest.raises(UserError, match="the architecture gpt2"):
        load(text_checkpoint("gpt2"), "int8")


@pytest.mark.parametrize(("name", "features"), [("generic", ""), ("haswell", "+avx2,+fma,+f16c")])
def test_the_kernels_are_right_without_avx512(text_checkpoint, tmp_path, name, features):
    from llvmlite.binding import get_host_cpu_features

    if features and not get_host_cpu_features().get("avx2"):
        pytest.skip("This processor has no AVX2.")
    folder = text_checkpoint("qwen3", dtype="bfloat16" if features else "float16", **WINDOW)
    program = f"""
import pathlib, numpy
from fairdraw.language.cpu.products import PANEL
from fairdraw.language.interface import Extension
from fairdraw.language.networks import load_network
assert PANEL == 16
network = load_network("", pathlib.Path({str(folder)!r}), "cpu", "stored")
numpy.save("logits.npy", network.extend([Extension(network.open(300), {TEXTS[0]}, 300)])[0])
"""
    other = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features or "-f16c"}
    subprocess.run([sys.executable, "-c", program], env=other, cwd=tmp_path, check=True)
    assert distance(folder, TEXTS[0], np.load(tmp_path / "logits.npy")) < 1e-4


@pytest.mark.parametrize("kind", ["mamba", "openai-gpt"])
def test_models_whose_state_cannot_rewind_still_decode(text_checkpoint, kind):
    network = load(folder := text_checkpoint(kind))
    assert not network.rewinds
    cache, tokens = network.open(30), TEXTS[0][:30]
    network.extend([Extension(cache, tokens[:20], 0)])
    logits = [network.extend([Extension(cache, [token], 1)])[0] for token in tokens[20:]]
    assert distance(folder, tokens, np.concatenate(logits)) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox"])
def test_passes_of_fixed_shapes_over_the_whole_pool_agree(text_checkpoint, kind):
    folder, device = text_checkpoint(kind, hidden_size=128), choose_device()
    network = PooledModel(loading.load_module(folder, device), device, graphs=True)
    for tokens, logits in zip(TEXTS, read_in_pieces(network), strict=True):
        assert distance(folder, tokens, logits) < 1e-4


@pytest.fixture
def on_triton(triton_device, monkeypatch):
    from fairdraw.language.cuda import forward, runtime

    if triton_device == CPU:  # which lacks this one product
        monkeypatch.setattr(forward, "multiply_into_float32", lambda a, b: a.float() @ b.float())

    def load(folder, adapter=None):
        stored = LlamaWeights(Llama.from_config(read_config("", folder)), list_weights(folder))
        return runtime.CudaLlama(stored, triton_device, adapter)

    return load


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": "float32"}),
        ("mistral", {"sliding_window": 20, "tie_word_embeddings": True, "dtype": "float16"}),
        ("qwen3", {"head_dim": 128, "rope_parameters": LLAMA3}),
    ],
)
def test_the_gpu_kernels_agree_with_transformers(text_checkpoint, on_triton, kind, changes):
    folder = text_checkpoint(kind, num_attention_heads=2, num_key_value_heads=1, **changes)
    network, (long, short) = on_triton(folder), TEXTS
    first, second = network.open(80), network.open(9)
    found = network.extend([Extension(first, long[:62], 62), Extension(second, short[:2], 2)])
    network.extend([Extension(second, [7], 0)])
    second = network.copy(second, 2, 9)
    later = network.extend([Extension(first, long[62:65], 3), Extension(second, short[2:3], 1)])
    for tokens, *logits in zip((long[:65], short[:3]), found, later, strict=True):
        assert distance(folder, tokens, np.concatenate(logits)) < 2e-5


def test_the_gpu_kernels_apply_an_adapter(llama, on_triton):
    rng, shapes = np.random.default_rng(0), {"lm_head": 280, "model.layers.1.mlp.up_proj": 200}
    layers = {
        name: Factors(*(0.1 * rng.standard_normal(x, np.float32) for x in ((3, 136), (rows, 3))))
        for name, rows in shapes.items()
    }
    adapter = Adapter(layers, 6, None)
    merged = loading.load_module(llama, CPU, adapter)(torch.tensor([TEXTS[0][:4]])).logits[0]
    network = on_triton(llama, adapter)
    (logits,) = network.extend([Extension(network.open(4), TEXTS[0][:4], 4)])
    np.testing.assert_allclose(logits, merged, atol=1e-4)
    assert distance(llama, TEXTS[0][:4], logits) > 0.01


@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")
@pytest.mark.parametrize(
    ("runtime", "kind", "changes"),
    [
        ("CudaLlama", "llama", {}),
        ("CudaLlama", "qwen2", WINDOW),
        ("PooledModel", "gpt2", {}),
        ("SeparateModel", "bloom", {}),
    ],
)
def test_cuda_agrees_with_transformers(text_checkpoint, runtime, kind, changes):
    network = load_network("", folder := text_checkpoint(kind, **changes), "cuda", "stored")
    assert type(network).__name__ == runtime
    for _ in range(2):  # the second time, every pass is a replay
        for tokens, logits in zip(TEXTS, read_in_pieces(network), strict=True):
            assert distance(folder, tokens, logits) < 1e-4


def test_pooled_slots_are_reused_and_never_shared(llama):
    network = PooledModel(loading.load_module(llama, CPU), CPU, graphs=False)
    first, second, third = (network.open(size) for size in (10, 20, 30))
    del second
    assert [cache.state for cache in (first, third, network.open(21), network.open(20))] == [
        1,
        31,
        61,
        11,
    ]


@pytest.mark.parametrize(("tokens", "outputs"), [([280], 1), ([-1], 1), ([0] * 5, 1), ([0], 2)])
def test_nothing_out_of_bounds_reaches_the_kernels(llama, tokens, outputs):
    network = load(llama)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        network.extend([Extension(network.open(4), tokens, outputs)])


def test_damaged_checkpoints_are_named(text_checkpoint):
    folder = text_checkpoint()
    config = json.loads((folder / "config.json").read_text())
    for change, message in [
        ({"intermediate_size": 300}, "has the shape"),
        ({"num_hidden_layers": 3}, "has no weights for model.layers.2"),
        ({"architectures": ["BertForMaskedLM"]}, "Give a causal language model"),
        ({"num_key_value_heads": 3}, "config.json"),
        ({"hidden_size": "large"}, "config.json"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(UserError, match=message):
            load(folder)
    (folder / "config.json").write_text(json.dumps(config))
    os.truncate(folder / "model.safetensors", 100_000)
    with pytest.raises(UserError, match="damaged"):
        load(folder)
