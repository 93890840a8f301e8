import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMPipeline, DiffusionPipeline, UNet2DModel

from fairdraw.diffusion import calibrate, export, sample, train
from fairdraw.diffusion.scheduler import CalibratedScheduler
from fairdraw.errors import UserError

IMAGES = np.random.default_rng(0).integers(256, size=(20, 8, 8, 3), dtype=np.uint8)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def from_pipeline(pipeline, **options):
    generator = torch.Generator().manual_seed(0)
    images = pipeline(batch_size=2, generator=generator, output_type="np", **options).images
    return 2 * images.transpose(0, 3, 1, 2) - 1


@pytest.mark.parametrize("recipe", ["default", "improved", "ddpm"])
def test_stock_ddim_gives_our_images(tmp_path, recipe, rounding):
    train(IMAGES, tmp_path / "run", steps=12, network="tiny", recipe=recipe, batch_size=4)
    assert export(tmp_path / "run", tmp_path / "out").pipeline
    clipping = {"use_clipped_model_output": True} if recipe == "ddpm" else {}
    theirs = from_pipeline(DiffusionPipeline.from_pretrained(tmp_path / "out"), **clipping)
    for model in ("run", "out"):
        ours = sample(tmp_path / model, sampler="ddim", noise=noise(2, 3, 8, 8).numpy())
        np.testing.assert_allclose(ours.samples.values, theirs, atol=2e-3 * rounding)


def test_a_run_with_classes_gives_its_network_and_scheduler(bars_run, tmp_path):
    result = export(bars_run.run, tmp_path)
    assert (result.pipeline, result.classes) == (False, ["across", "down"])
    unet = UNet2DModel.from_pretrained(tmp_path, subfolder="unet")
    scheduler = DDIMScheduler.from_pretrained(tmp_path, subfolder="scheduler")
    scheduler.set_timesteps(20)
    state = start = noise(2, 3, *unet.config.sample_size)
    for time in scheduler.timesteps:
        with torch.no_grad():
            output = unet(state, time, torch.tensor([1, 1])).sample
        state = scheduler.step(output, time, state).prev_sample
    options = {"sampler": "ddim", "steps": 20, "label": "down", "guidance": 1}
    ours = sample(bars_run.run, noise=start.numpy(), **options).samples.values
    np.testing.assert_allclose(ours, state[..., :9, :7].clamp(-1, 1), atol=2e-3)
    with pytest.raises(UserError, match="--force"):
        export(bars_run.run, tmp_path)
    with pytest.raises(UserError, match="a run"):
        export(bars_run.run, bars_run.run, force=True)


@pytest.mark.parametrize(
    ("data", "method", "reason"),
    [
        (IMAGES, "flow", "velocity"),
        (IMAGES, "vae", "autoencoder"),
        (IMAGES[:, 0, 0], None, "vectors"),
    ],
)
def test_what_diffusers_cannot_express_is_refused(tmp_path, data, method, reason):
    train(data, tmp_path / "run", steps=1, network="tiny", method=method)
    with pytest.raises(UserError, match=reason):
        export(tmp_path / "run", tmp_path / "out")


def test_the_calibrated_solver_runs_in_a_stock_pipeline(tmp_path, empty_cache):
    train(IMAGES, tmp_path / "run", steps=30, network="tiny", batch_size=4)
    folder = export(tmp_path / "run", tmp_path / "out").out
    unet = UNet2DModel.from_pretrained(folder, subfolder="unet")
    pipeline = DDPMPipeline(unet, CalibratedScheduler(str(folder)))
    with pytest.raises(UserError, match="fairdraw calibrate"):
        from_pipeline(pipeline, num_inference_steps=4)
    calibrate(folder, 4, calls=1)
    ours = sample(folder, sampler="calibrated", steps=4, noise=noise(2, 3, 8, 8).numpy())
    theirs = from_pipeline(pipeline, num_inference_steps=4)
    np.testing.assert_allclose(ours.samples.values, theirs, atol=5e-3)
