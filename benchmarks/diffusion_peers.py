"""diffusers at its best settings."""

import itertools
import math
import time

import numpy as np
import torch
from diffusers import (
    DDIMScheduler,
    DDPMPipeline,
    DDPMScheduler,
    DEISMultistepScheduler,
    DPMSolverMultistepScheduler,
    DPMSolverSinglestepScheduler,
    UNet2DModel,
    UniPCMultistepScheduler,
)
from diffusers.training_utils import EMAModel

HAS_BF16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def scheduler_candidates():
    """Name → (class, options), for the deterministic schedulers that call once per step."""
    spacings = {
        "linspace": {},
        "karras": {"use_karras_sigmas": True},
        "exponential": {"use_exponential_sigmas": True},
        "beta": {"use_beta_sigmas": True},
    }
    families = {
        "UniPC-2": (UniPCMultistepScheduler, {"solver_order": 2}),
        "UniPC-3": (UniPCMultistepScheduler, {"solver_order": 3}),
        "UniPC-3 bh1": (
            UniPCMultistepScheduler,
            {"solver_order": 3, "solver_type": "bh1", "final_sigmas_type": "sigma_min"},
        ),
        "DPM++-2M": (DPMSolverMultistepScheduler, {"solver_order": 2}),
        "DPM++-3M": (DPMSolverMultistepScheduler, {"solver_order": 3}),
        "DPM++-2S": (DPMSolverSinglestepScheduler, {"solver_order": 2, "lower_order_final": True}),
        "DEIS-3": (DEISMultistepScheduler, {"solver_order": 3}),
    }
    candidates = {
        "DDIM trailing": (DDIMScheduler, {"timestep_spacing": "trailing", "clip_sample": False})
    }
    for family, (kind, options) in families.items():
        for spacing, more in spacings.items():
            candidates[f"{family} {spacing}"] = (kind, options | more)
    return candidates


@torch.no_grad()
def run_scheduler(network, scheduler, steps, noise):
    """The loop of diffusers' pipelines, with the state kept in float32."""
    scheduler.set_timesteps(steps)
    if hasattr(scheduler, "set_begin_index"):  # or two equal first time steps derail it
        scheduler.set_begin_index(0)
    state = noise * scheduler.init_noise_sigma
    for step in scheduler.timesteps:
        output = network(state, step.float()[None]).float()
        state = scheduler.step(output, step, state).prev_sample
    return state.clamp(-1, 1)


def stock_network(unet, dtype, compiled):
    """`unet` in channels-last `dtype`, compiled with frozen weights if asked."""
    unet = unet.to(memory_format=torch.channels_last).to(dtype).eval()
    forward = torch.compile(unet, dynamic=False, options={"freezing": True}) if compiled else unet
    return lambda state, step: (
        forward(state.to(dtype, memory_format=torch.channels_last), step).sample
    )


def training_steps(unet, images, batch_size, compiled, learning_rate):
    """The recipe of diffusers' `train_unconditional.py`. Each step yields the averaged weights.

    It gets bf16 where the device has it, channels-last tensors, fused AdamW and data in memory.
    """
    device, scheduler = unet.to(memory_format=torch.channels_last).device, DDPMScheduler()
    torch.backends.cudnn.benchmark, on_gpu = True, device.type == "cuda"
    mode = "reduce-overhead" if on_gpu else None
    forward = torch.compile(unet, dynamic=False, mode=mode) if compiled else unet
    optimiser = torch.optim.AdamW(
        unet.parameters(), betas=(0.95, 0.999), weight_decay=1e-6, fused=True
    )
    average = EMAModel(unet.parameters(), use_ema_warmup=True, power=0.75, foreach=True)
    data, steps = torch.tensor(np.array(images), device=device) / 127.5 - 1, itertools.count(1)
    while True:
        order = torch.randperm(len(data), device=device)
        for rows in order.split(batch_size)[: len(data) // batch_size]:
            optimiser.param_groups[0]["lr"] = learning_rate(next(steps))
            clean, times = data[rows], torch.randint(1000, [batch_size], device=device)
            noise = torch.randn_like(clean)
            optimiser.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, HAS_BF16 or on_gpu):
                output = forward(scheduler.add_noise(clean, noise, times), times).sample
            torch.nn.functional.mse_loss(output.float(), noise).backward()
            torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
            optimiser.step()
            average.step(unet.parameters())
            yield average


def train_with_diffusers(images, config, seconds, learning_rate, batch_size, compiled):
    """With its cosine decay run on the clock, which starts after the first step has compiled.

    Returns the pipeline with averaged weights, and its steps.
    """
    torch.manual_seed(0)
    unet, share, started = UNet2DModel(**config), 0, None

    def rate(step):
        return learning_rate * min(step / 500, (1 + math.cos(math.pi * share)) / 2)

    for steps, average in enumerate(training_steps(unet, images, batch_size, compiled, rate), 1):
        started = started or time.monotonic()
        if (share := (time.monotonic() - started) / seconds) >= 1:
            average.copy_to(unet.parameters())
            unet.to(memory_format=torch.contiguous_format)
            return DDPMPipeline(unet, DDPMScheduler()), steps
