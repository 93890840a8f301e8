"""The calibrated solver as a scheduler for diffusers."""

import math
from typing import Any

import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

from fairdraw.diffusion.denoiser import Prediction, clipped
from fairdraw.diffusion.loading import as_model, load_model
from fairdraw.diffusion.model import ALWAYS_CLIP_ABOVE
from fairdraw.diffusion.samplers import choose_sampler
from fairdraw.diffusion.solvers import no_noise


class CalibratedScheduler(SchedulerMixin, ConfigMixin):  # type: ignore[misc]
    """Uses what `calibrate` stored for `model`, a run folder or a checkpoint's name.

    The solver maps the noise to its first state without a network, but a pipeline calls its network
    before it asks its scheduler. So `timesteps` has one more entry than the steps asked for, and
    the first output is not used.
    """

    init_noise_sigma = 1.0
    order = 1

    @register_to_config
    def __init__(self, model: str, guidance: float | None = None) -> None:
        self._model, self._guidance = as_model(load_model(model, device="cpu")), guidance

    def set_timesteps(self, num_inference_steps: int, device: Any = None) -> None:
        options: dict[str, Any] = {"steps": num_inference_steps, "guidance": self._guidance}
        self._solver = choose_sampler(self._model, "calibrated", **options).solver
        schedule, self._sigmas = self._model.schedule, self._solver.sigmas.tolist()
        times = [len(schedule) - 1, *map(schedule.time_at, self._sigmas)]
        self.timesteps, self._calls = torch.tensor(times, device=device), 0
        self._history: list[Tensor] = []

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        return sample

    def step(
        self,
        model_output: Tensor,
        timestep: Any,
        sample: Tensor,
        return_dict: bool = True,
        **_: Any,
    ) -> Any:
        state, output = sample.cpu().float(), model_output.cpu().float()
        index, self._calls = self._calls - 1, self._calls + 1
        if index < 0:
            state = self._solver.start(state, self._history)
        else:
            noisy = state * math.hypot(1, sigma := self._sigmas[index])
            seen = Prediction.from_output(self._model.target, output, noisy, sigma)
            seen = clipped(lambda *_: seen, ALWAYS_CLIP_ABOVE)(noisy, sigma, None)
            state = self._solver.step(index, noisy, seen, self._history, no_noise)
        moved = (state / math.hypot(1, [*self._sigmas, 0][index + 1])).to(sample)
        return SchedulerOutput(moved) if return_dict else (moved,)
