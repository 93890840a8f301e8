"""The tabs on language models: tokens, sampling and speculation."""

from collections.abc import Iterator
from html import escape
from typing import Any

import gradio as gr

from fairdraw.explorer.models import Models
from fairdraw.explorer.parts import chip, on, view
from fairdraw.language import stream, token_texts

_LONGEST_TEXT = 5000
_UNLIKELY = 0.1


def text_box(value: str, label: str, lines: int = 1) -> Any:
    return gr.Textbox(value, label=label, lines=lines, max_length=_LONGEST_TEXT)


def tokens_tab(models: Models) -> None:
    def cut(text: str) -> str:
        tokens = models.tokenizer.encode(text, add_special_tokens=False)
        chips = map(chip, token_texts(models.tokenizer.decode, tokens), tokens)
        return f"<p>{len(text):,} characters, {len(tokens):,} tokens</p>{''.join(chips)}"

    gr.Markdown(
        "A model reads numbered tokens. A dot is a space, and … is a token that holds only some of "
        "a character's bytes."
    )
    sentence = text_box("Unbelievably, 2027 tokens aren't words. 模型读的是词元。", "Sentence")
    go, shown = gr.Button("Cut into tokens"), view()
    on([go.click, sentence.change], cut, [sentence], [shown])


def sampling_tab(models: Models) -> None:
    def write(prompt: str, temperature: float) -> Iterator[tuple[str, str]]:
        shown = [f"<p><b>{name}</b></p>{escape(prompt)} " for name in ("Greedy", "Sampled")]
        options: Any = {"raw": True, "max_tokens": 60, "draft_length": 0, "probabilities": True}
        for side, own in enumerate((0, temperature)):
            for piece in stream(models.language, prompt, temperature=own, **options):
                chance = sum(piece.probabilities or ())  # of its one token
                shown[side] += chip(piece.text, f"{chance:.2f}", "unlikely" * (chance < _UNLIKELY))
                yield shown[0], shown[1]

    gr.Markdown(
        "Always taking the likeliest token tends to go in circles; drawing from the law does not. "
        f"Under each token is the model's probability for it, yellow if below {_UNLIKELY}."
    )
    prompt = text_box("The cat sat on the mat. The dog", "Text to continue")
    temperature, go = (
        gr.Slider(0.1, 2, 1, step=0.1, label="Temperature"),
        gr.Button("Continue twice"),
    )
    with gr.Row():
        shown = [view(), view()]
    on([go.click], write, [prompt, temperature], shown)


def speculation_tab(models: Models) -> None:
    def write(prompt: str, length: int) -> Iterator[str]:
        model, shown, written = models.language, "", list[int]()
        options: Any = {"max_tokens": 80, "temperature": 0.8, "rule": "token"}
        for passes, piece in enumerate(stream(model, prompt, draft_length=length, **options), 1):
            drafts, tokens = (
                token_texts(model.tokenizer.decode, [*written, *own])[len(written) :]
                for own in (piece.draft_ids, piece.token_ids)
            )
            kept, written = piece.accepted, written + piece.token_ids
            shown += "".join(chip(text, kind="kept") for text in tokens[:kept])
            shown += "".join(chip(text, kind="rejected") for text in drafts[kept:])
            shown += "".join(
                chip(text, kind="replaced" * bool(drafts[kept:])) for text in tokens[kept:]
            )
            counts = f"{len(written)} tokens in {passes} passes. Drafts: {escape(model.draft)}."
            yield f"<p>{counts}</p>{shown}"

    gr.Markdown("A small model drafts tokens, and the large one checks them all in one pass.")
    legend = (
        ("kept", "kept"),
        ("rejected", "rejected"),
        ("its replacement", "replaced"),
        ("a bonus", ""),
    )
    view("".join(chip(text, kind=kind) for text, kind in legend))
    prompt = text_box("Explain in a few sentences why the sky is blue.", "Question")
    length, go = gr.Slider(1, 8, 4, step=1, label="Tokens drafted at a time"), gr.Button("Answer")
    on([go.click], write, [prompt, length], [view()])
