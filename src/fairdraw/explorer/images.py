"""The tabs on diffusion: adding noise to a picture, and taking it away."""

from collections.abc import Iterator
from pathlib import Path

import gradio as gr
import numpy as np
import torch

from fairdraw.diffusion import choose_sampler
from fairdraw.diffusion.randomness import Draws
from fairdraw.diffusion.schedule import Schedule
from fairdraw.diffusion.solvers import solve
from fairdraw.explorer.models import Models
from fairdraw.explorer.parts import frames, on, view
from fairdraw.files.datasets import read_dataset

_STOPS, _SIDE = 50, 200


def noising_tab(_: Models) -> None:
    whole = Schedule.linear()
    stride = len(whole) // _STOPS
    schedule = Schedule(whole.sigmas[stride - 1 :: stride])

    def look(states: list[np.ndarray], step: int) -> str:
        if not states:
            return "Drop a picture above."
        signal = 1 / (1 + whole.sigmas[step - 1] ** 2) if step else 1
        caption = f"Step {step}: signal {signal:.1%}"
        return frames([("Your picture", states[0]), (caption, states[step // stride])])

    def walk(path: str, step: int) -> tuple[str, list[np.ndarray]]:
        clean = read_dataset(Path(path), longest_side=_SIDE, one_image=True).values()[0]
        later = schedule.walk(torch.from_numpy(clean), torch.Generator().manual_seed(0))
        states = [clean, *(state.numpy() for state in later)]
        return look(states, step), states

    gr.Markdown(
        "Each step shrinks the picture a little and adds new noise. The slider moves along one "
        "such path."
    )
    picture, states = gr.File(label="Picture", height=120), gr.State([])
    step, shown = gr.Slider(0, len(whole), 200, step=stride, label="Noising step"), view()
    on([picture.upload], walk, [picture, step], [shown, states])
    on(
        [step.input],
        lambda own, at: look(own, min(max(0, int(at or 0)), len(whole))),
        [states, step],
        [shown],
    )


def denoising_tab(models: Models) -> None:
    def draw(seed: int) -> Iterator[tuple[str, list[str]]]:
        model, draws, film = models.diffusion, Draws(abs(int(seed or 0)), range(1)), []
        sampler = choose_sampler(model, "ddpm", steps=_STOPS)
        noises = (draws.normal(model.codec.shape, k).to(model.device) for k in range(1 + _STOPS))
        start, own = next(noises), model.conditions_for(draws, None)
        condition = own.conditions.to(model.device) if own else None
        both = (
            solve(sampler.denoiser, sampler.solver, start, condition, noise)
            for noise in (noises.__next__, lambda: 0 * start)
        )
        for index, steps in enumerate(zip(*both, strict=True), 1):
            shown = ""
            for name, step in zip(("With", "Without"), steps, strict=True):
                pair = torch.cat([step.state / np.hypot(1, step.sigma), step.clean])
                shown += f"<p><b>{name} the noise term</b>, step {index} of {_STOPS}</p>"
                shown += frames(
                    zip(("State", "Predicted image"), model.codec.decode(pair), strict=True)
                )
            film.append(shown)
            yield shown, film

    def look(film: list[str], step: int) -> str:
        return film[min(max(1, int(step or 1)), len(film)) - 1] if film else "Generate first."

    gr.Markdown(
        "From one noise, twice. Each step predicts the image, moves towards it and adds a little "
        "new noise. Without that term the state shrinks too fast, and detail never forms."
    )
    with gr.Row():
        seed, go = gr.Number(0, label="Seed", precision=0), gr.Button("Generate an image")
    step, shown, film = (
        gr.Slider(1, _STOPS, _STOPS, step=1, label="Look back at step"),
        view(),
        gr.State([]),
    )
    on([go.click], draw, [seed], [shown, film])
    on([step.input], look, [film, step], [shown])
