import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import settings

from fairdraw.language.networks import resolve_device

# Without a GPU, its kernels run in Triton's interpreter. Triton reads this as it is imported.
if resolve_device(None) == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TINY_UNET = {
    "sample_size": 8,
    "block_out_channels": (32, 32),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 8,
}


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAIRDRAW_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def triton_device():
    import torch

    pytest.importorskip("triton")
    return torch.device("cpu" if "TRITON_INTERPRET" in os.environ else "cuda")


@pytest.fixture(scope="session")
def rounding():
    """A factor for tolerances: a GPU's convolutions round their inputs to 10 bits."""
    return 1 if resolve_device(None) == "cpu" else 10


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRDRAW_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def stock_unet():
    """Makes a small seeded `UNet2DModel`, with any options changed."""

    def make(**options):
        import torch
        from diffusers import UNet2DModel

        torch.manual_seed(0)
        return UNet2DModel(**TINY_UNET | options).eval()

    return make


@pytest.fixture
def checkpoint(tmp_path, stock_unet):
    """Saves a small diffusers pipeline, and gives its folder and the pipeline."""

    def save(unet=None, name="checkpoint", **scheduler):
        from diffusers import DDPMPipeline, DDPMScheduler

        pipeline = DDPMPipeline(stock_unet(**unet or {}), DDPMScheduler(**scheduler))
        pipeline.save_pretrained(tmp_path / name)
        return tmp_path / name, pipeline

    return save


@pytest.fixture(scope="session")
def bars_folder(tmp_path_factory):
    """White 9×7 RGB images in two class folders, each with one black bar across or down."""
    from PIL import Image

    folder, rng = tmp_path_factory.mktemp("bars"), np.random.default_rng(0)
    for name in ("across", "down"):
        (folder / name).mkdir()
        for index in range(40):
            image = np.full((9, 7, 3), 255, np.uint8)
            bar = np.s_[rng.integers(1, 8)] if name == "across" else np.s_[:, rng.integers(1, 6)]
            image[bar] = (0, 0, 30)
            Image.fromarray(image).save(folder / name / f"{index}.png")
    return folder


@pytest.fixture(scope="session")
def bars_run(bars_folder, tmp_path_factory):
    from fairdraw.diffusion import train

    return train(
        bars_folder, tmp_path_factory.mktemp("run"), steps=250, network="tiny", batch_size=32
    )


@pytest.fixture(scope="session")
def peaks_run(tmp_path_factory):
    """Trained on ½N(−2, 0.25) + ½N(2, 0.25)."""
    from fairdraw.diffusion import train

    rng = np.random.default_rng(0)
    values = np.repeat([-2, 2], 20_000) + 0.5 * rng.standard_normal(40_000)
    return train(values, tmp_path_factory.mktemp("run"), steps=1000, network="tiny")


def save_tokenizer(folder, text, template):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=280,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|end|>", "bos_token": "<|start|>", "chat_template": template}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.fixture(scope="session")
def text_checkpoint(tmp_path_factory):
    """Saves a small random model with a byte-level tokenizer, and gives its folder."""

    def save(
        kind="llama",
        folder=None,
        dtype="bfloat16",
        text="the quick brown fox jumps over the lazy dog and then rests",
        template=TEMPLATE,
        shard="1GB",
        **changes,
    ):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        options = {
            "vocab_size": 280,
            "hidden_size": 136,
            "intermediate_size": 200,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 512,
            "initializer_range": 0.1,
            "bos_token_id": 1,
            "eos_token_id": 0,
            "pad_token_id": 0,
        }
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **options | changes))
        with torch.no_grad():  # or gains would all be 1, and biases 0
            for name, vector in model.named_parameters():
                if vector.ndim == 1 or "embed" in name:
                    vector += 0.2 * torch.randn_like(vector)
        folder = folder or tmp_path_factory.mktemp("alone") / kind
        model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
        save_tokenizer(folder, text, template)
        return folder

    return save


@pytest.fixture(scope="session")
def llama(text_checkpoint):
    return text_checkpoint()


@pytest.fixture(scope="session")
def running():
    """Starts a command that listens, and gives its address."""

    @contextmanager
    def start(*arguments):
        command = [sys.executable, "-m", "fairdraw", *map(str, arguments), "--port", "0", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                yield json.loads(process.stdout.readline())["url"]
            finally:
                process.terminate()

    return start


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, driver.chromium.launch(executable_path=program) as started:
        yield started
