import json
import math
import os

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler

from fairdraw.diffusion import choose_sampler, load_model, sample
from fairdraw.diffusion.checkpoints import schedule_from_diffusers
from fairdraw.diffusion.solvers import solve
from fairdraw.errors import UserError
from fairdraw.nets.unet import UNet

STEPS = 10


def assert_steps_match(folder, unet, scheduler, options, step_options):
    """Every step starts from our state, and both sides draw the same noise."""
    sampler = choose_sampler(load_model(folder, device="cpu"), steps=STEPS, **options)
    noise = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    draw = lambda: torch.randn(noise.shape, generator=ours)  # noqa: E731
    steps = list(solve(sampler.denoiser, sampler.solver, noise, draw=draw))
    scheduler.set_timesteps(STEPS)
    following = [step.sigma for step in steps[1:]] + [0]
    torch.testing.assert_close(steps[0].state / math.hypot(1, steps[0].sigma), noise)
    for time, step, then in zip(scheduler.timesteps, steps, following, strict=True):
        state = step.state / math.hypot(1, step.sigma)
        with torch.no_grad():
            output = unet(state, time).sample
        expected = scheduler.step(output, time, state, generator=theirs, **step_options).prev_sample
        if then or "variance" not in options:  # with no more noise, as diffusers does from t = 0
            found = step.result / math.hypot(1, then)
            torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("variance", ["small", "large"])
def test_ancestral_steps_match_diffusers(checkpoint, variance, clip):
    folder, pipeline = checkpoint(
        variance_type=f"fixed_{variance}", clip_sample=clip, timestep_spacing="trailing"
    )
    assert_steps_match(
        folder, pipeline.unet, pipeline.scheduler, {"name": "ddpm", "variance": variance}, {}
    )


@pytest.mark.parametrize("target", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize(("eta", "clip"), [(0, False), (0, True), (0.6, True), (1, False)])
def test_ddim_steps_match_diffusers(checkpoint, target, eta, clip):
    folder, pipeline = checkpoint(prediction_type=target, clip_sample=clip)
    scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, timestep_spacing="trailing")
    step_options = {"eta": eta, "use_clipped_model_output": True}
    assert_steps_match(folder, pipeline.unet, scheduler, {"name": "ddim", "eta": eta}, step_options)


@pytest.mark.parametrize(
    "options",
    [
        {"beta_schedule": "scaled_linear"},
        {"beta_schedule": "sigmoid"},
        {"beta_schedule": "squaredcos_cap_v2"},
        {"trained_betas": [0.1, 0.5, 0.9], "num_train_timesteps": 3},
        {"rescale_betas_zero_snr": True, "num_train_timesteps": 200},
    ],
)
def test_schedules_equal_diffusers(options):
    scheduler = DDPMScheduler(**options)
    signal = 1 / (1 + schedule_from_diffusers(scheduler.config).sigmas ** 2)
    np.testing.assert_allclose(signal, scheduler.alphas_cumprod, atol=2e-6)


def test_zero_terminal_signal_is_refused_with_noise_prediction_only(checkpoint):
    with pytest.raises(UserError, match="ends with no signal"):
        load_model(checkpoint(rescale_betas_zero_snr=True)[0])
    folder, _ = checkpoint(name="v", rescale_betas_zero_snr=True, prediction_type="v_prediction")
    assert np.abs(sample(folder, steps=5, seed=0).samples.values).mean() < 0.9


@pytest.mark.parametrize("steps", [4, 20])
@pytest.mark.parametrize("name", ["multistep", "ddim", "ddpm"])
def test_a_noise_predictor_on_a_cosine_schedule_does_not_blow_up(checkpoint, name, steps):
    model = load_model(
        checkpoint(beta_schedule="squaredcos_cap_v2", clip_sample=False)[0], device="cpu"
    )
    sampler, noise = choose_sampler(model, name, steps=steps), torch.randn(2, 3, 8, 8)
    _, second, *_, last = solve(sampler.denoiser, sampler.solver, noise, draw=lambda: noise)
    assert second.state.std() < 2 * math.hypot(1, second.sigma)
    assert last.result.isfinite().all()


@pytest.mark.parametrize("unet", [{"act_fn": "gelu"}, {"out_channels": 6}])
def test_other_networks_give_diffusers_prediction(checkpoint, unet):
    folder, pipeline = checkpoint(unet)
    model, noisy = load_model(folder, device="cpu"), torch.randn(2, 3, 8, 8)
    sigma = model.schedule.sigmas[300]
    expected = pipeline.unet(noisy / math.hypot(1, sigma), 300).sample[:, :3]
    assert isinstance(model.network, UNet) == ("act_fn" not in unet)
    torch.testing.assert_close(
        model.denoiser()(noisy, sigma, None).noise, expected, atol=1e-4, rtol=0
    )


def test_early_checkpoints_load_but_their_pickles_run_no_code(checkpoint, tmp_path):
    folder, pipeline = checkpoint()
    expected = load_model(folder).fingerprint()
    for path in [*folder.glob("*/*.json")]:
        path.rename(folder / path.name)
    (folder / "unet" / "diffusion_pytorch_model.safetensors").unlink()
    early = {
        name.replace("to_q", "query").replace("to_out.0", "proj_attn"): weight
        for name, weight in pipeline.unet.state_dict().items()
    }
    torch.save(early, folder / "diffusion_pytorch_model.bin")
    assert load_model(folder).fingerprint() == expected

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Trap()}, folder / "diffusion_pytorch_model.bin")
    with pytest.raises(UserError, match="more than weights"):
        load_model(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("unet/config.json", {"_class_name": "UNet2DConditionModel"}, "neither"),
        ("unet/config.json", {"layers_per_block": 2}, "do not fit"),
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "pixels"),
        ("scheduler/scheduler_config.json", {"beta_schedule": None}, "noise schedule"),
    ],
)
def test_other_kinds_of_checkpoint_are_refused(checkpoint, file, change, message):
    path = checkpoint()[0] / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        load_model(path.parents[file.count("/")])
