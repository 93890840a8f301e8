"""The tab on watermarking: a marked text to edit, and its evidence."""

from collections.abc import Iterator
from typing import Any

import gradio as gr
import numpy as np

from fairdraw.explorer.models import Models
from fairdraw.explorer.parts import chip, curve, on, view
from fairdraw.explorer.writing import text_box
from fairdraw.language import stream, token_texts
from fairdraw.watermark import detect_many
from fairdraw.watermark.detection import DEFAULT_LEVEL
from fairdraw.watermark.page import shade_of, summary

_POINTS = 40


def tab(models: Models) -> None:
    def examine(text: str) -> str:
        key = models.key
        ends = np.unique(np.linspace(0, len(text), _POINTS).astype(int))
        *_, whole = starts = list(detect_many([text[:end] for end in ends], key))
        texts = token_texts(key.vocabulary.decode, key.vocabulary.encode(text, False))
        chips = (
            chip(own, "–" if np.isnan(value) else f"{value:+.1f}", shade_of(value))
            for own, value in zip(texts, whole.evidence.tolist(), strict=False)
        )
        growth = curve(
            [each.tokens for each in starts],
            [-np.log10(max(each.p_value, 1e-300)) for each in starts],
            limit=-np.log10(DEFAULT_LEVEL),
            xlabel="tokens read",
            ylabel="evidence, −log₁₀ p",
        )
        return f"<p><b>{summary(whole)}</b></p>{''.join(chips)}{growth}"

    def write(prompt: str) -> Iterator[tuple[Any, str]]:
        text, options = "", dict[str, Any](max_tokens=150, temperature=0.8, top_p=0.95)
        for piece in stream(models.language, prompt, key=models.key, **options):
            yield gr.skip(), (text := text + piece.text)
        yield examine(text), text

    gr.Markdown(
        "A new secret key leans each choice towards tokens that it scores highly. Under each "
        "token is its score, in standard deviations above chance. Edit the text, or paste your "
        "own: a changed word also changes the next four scores. The dotted line is the 1% level, "
        "for one look at the whole text."
    )
    prompt, go = (
        text_box("Write a short story about a lighthouse keeper.", "Request"),
        gr.Button("Write with a mark"),
    )
    text, shown = text_box("", "Text to examine", 5), view()
    on([go.click], write, [prompt], [shown, text])
    on([text.change], examine, [text], [shown])
