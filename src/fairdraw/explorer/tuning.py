"""The tab on tuning: LoRA's size and DPO's loss."""

import gradio as gr
import numpy as np

from fairdraw.explorer.models import Models
from fairdraw.explorer.parts import curve, on, view
from fairdraw.language.tuning import dpo_loss
from fairdraw.nets.lora import count_parameters

_HIGHEST_RANK, _WIDEST_MARGIN = 256, 50


def _size(rank: int, side: int) -> str:
    ranks = [1, _HIGHEST_RANK]
    own, *ends = (count_parameters((side, side), each) for each in (rank, *ranks))
    words = (
        f"Rank {rank} trains {own:,} parameters, {own / side**2:.2%} of the matrix's {side**2:,}."
    )
    return f"<p>{words}</p>" + curve(ranks, ends, (rank, own), xlabel="rank", ylabel="parameters")


def _loss(margin: float, beta: float) -> str:
    margins = np.linspace(-_WIDEST_MARGIN, _WIDEST_MARGIN, 201).tolist()
    own, *losses = dpo_loss([float(margin), *margins], 0, beta).tolist()
    words = f"The loss is {own:.3f}: the chosen answer wins with chance {np.exp(-own):.1%}."
    return f"<p>{words}</p>" + curve(margins, losses, (margin, own), xlabel="margin", ylabel="loss")


def tab(_: Models) -> None:
    with gr.Row():
        with gr.Column():
            gr.Markdown("**LoRA** adds the product of two thin matrices to a frozen square one.")
            rank = gr.Slider(1, _HIGHEST_RANK, 8, step=1, label="Rank")
            side = gr.Slider(256, 8192, 4096, step=256, label="Side of the matrix")
            size = view(_size(rank.value, side.value))
        with gr.Column():
            gr.Markdown(
                "**DPO**'s margin is the chosen answer's gain in log-probability, less the other's."
            )
            margin = gr.Slider(-_WIDEST_MARGIN, _WIDEST_MARGIN, 0, step=1, label="Margin")
            beta = gr.Slider(0.01, 1, 0.1, step=0.01, label="β")
            loss = view(_loss(margin.value, beta.value))
    on([rank.input, side.input], _size, [rank, side], [size])
    on([margin.input, beta.input], _loss, [margin, beta], [loss])
