import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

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
