"""What `sample` does for models of tokens."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fairdraw.diffusion.discrete.answering import Answerer
from fairdraw.diffusion.discrete.decoder import Decoder
from fairdraw.diffusion.discrete.drawing import FILMED, Drawer, Drawn
from fairdraw.diffusion.discrete.model import TokenModel
from fairdraw.diffusion.discrete.painting import Painter
from fairdraw.diffusion.discrete.writing import Template, Writer
from fairdraw.diffusion.editing import Edit
from fairdraw.diffusion.results import DEFAULT_COUNT, SampleResult, check_samples_path, deliver
from fairdraw.diffusion.trajectory import check_trajectory
from fairdraw.errors import UserError, refuse_options, require_between
from fairdraw.files import pictures
from fairdraw.files.atomic import atomic_path
from fairdraw.files.prompts import Prompts
from fairdraw.files.text_outputs import check_text_output, write_texts
from fairdraw.progress import Progress, Report
from fairdraw.training import team

_MOST_TOKENS = 1_000_000
_SHARED = {"count", "steps", "sampler", "temperature", "guidance", "trajectory", "batch_size"}
_OWN = {
    "text": {"prompt", "prompts", "length", "gap", "clamp"},
    "pairs": {"prompt", "prompts", "candidates", "clamp"},
    "images": {"label", "image", "mask"},
}


def draw_all(
    drawer: Drawer, count: int, seed: int, report: Report, size: int | None = None, filmed: int = 0
) -> Iterator[Drawn]:
    """In batches, which a launcher's processes share."""
    helpers = team.current()
    size = min(size or drawer.size, -(-count // helpers.size))

    def draw(start: int) -> Drawn:
        drawn = drawer.draw(indices := range(start, min(count, start + size)), seed, filmed)
        report(Progress("Sampling", indices.stop / count))
        return drawn

    return helpers.spread(range(0, count, size), draw)


def _painter(decoder: Decoder, options: Mapping[str, Any]) -> tuple[Drawer, int]:
    """With the number of inputs that each want a sample, as for `_writer`."""
    model = decoder.model
    if "image" in options and "mask" not in options:
        raise UserError(f"{model.name} redraws a part of an image. Add --mask.")
    edit = Edit.read(model, options.get("image"), options.get("mask"), None)
    if edit and edit.masks is not None and not edit.masks.any((1, 2, 3)).all():
        raise UserError("One of the masks is all black, so nothing would change. Leave it out.")
    asked = model.request(options.get("label"), None)
    return Painter(decoder, asked, edit), len(edit.originals.examples) if edit else 0


def _writer(
    decoder: Decoder, prompts: Prompts | None, options: Mapping[str, Any]
) -> tuple[Drawer, int]:
    model, gap = decoder.model, options.get("gap", "_")
    if model.kind == "pairs":
        if not prompts:
            raise UserError(
                f"{model.name} answers a source. Give --source, or a table as --prompts."
            )
        return Answerer(decoder, prompts.texts, options.get("candidates")), len(prompts.texts)
    require_between("--length", length := options.get("length"), 0, _MOST_TOKENS)
    if not gap:
        raise UserError("--gap is what marks a gap, so it cannot be empty.")
    texts = prompts.texts if prompts else [""]
    templates = [Template.parse(model.text, text, gap, length) for text in texts]
    return Writer(decoder, templates), len(texts) if "prompts" in options else 0


def _save_films(path: Path, films: Mapping[int, list[Any]]) -> None:
    ordered = [films[index] for index in sorted(films)]
    with atomic_path(path) as staged:
        if path.suffix.lower() != ".txt":
            shown = np.unique(np.linspace(0, len(ordered[0]) - 1, 16).round().astype(int))
            frames = np.array([[x[min(at, len(x) - 1)] for x in ordered] for at in shown])
            pictures.save_trajectory(staged, *pictures.to_bytes(frames).transpose(2, 0, 1, 3, 4, 5))
            return
        blocks = (
            "".join(
                f"{made:3}  {text.replace(chr(10), '↵')}\n" for made, text in enumerate(film, 1)
            )
            for film in ordered
        )
        staged.write_text("\n".join(blocks), "utf-8")


def sample_tokens(
    model: TokenModel,
    path: Path | None,
    options: Mapping[str, Any],
    seed: int,
    force: bool,
    report: Report,
) -> SampleResult:
    """`options` are those of `sample` that were given."""
    unused = [name for name in options if name not in _SHARED | _OWN[model.kind]]
    refuse_options(options, unused, f"{model.name} is a {model.method} model of {model.kind}")
    decoding = (options.get(name) for name in ("steps", "guidance", "temperature", "clamp"))
    decoder = Decoder.choose(model, options["sampler"], *decoding)
    column = "source" if model.kind == "pairs" else "prompt"
    prompts = Prompts.given(options.get("prompt"), options.get("prompts"), column)
    drawer, given = (
        _painter(decoder, options) if model.makes_images else _writer(decoder, prompts, options)
    )
    count = options.get("count") or given or DEFAULT_COUNT
    if model.makes_images:
        check_samples_path(path, model, count, options.get("image"), force)
    elif path:
        check_text_output(path, options.get("prompts"), force)
    film_path = Path(options["trajectory"]).expanduser() if "trajectory" in options else None
    if film_path:
        check_trajectory(film_path, model, path, force)
    started, whole, filmed = time.monotonic(), Drawn([]), FILMED * bool(film_path)

    def batches() -> Iterator[Any]:
        for drawn in draw_all(drawer, count, seed, report, options.get("batch_size"), filmed):
            whole.calls, whole.films = max(whole.calls, drawn.calls), whole.films | drawn.films
            yield drawn.samples

    images = texts = None
    if model.makes_images:
        images = deliver(path, batches(), count, ())
    elif not path:
        texts = [text for batch in batches() for text in batch]
    elif team.current().leads:
        written = (text for batch in batches() for text in batch)
        write_texts(path, written, count, prompts, model.kind == "pairs")
    else:
        deque(batches(), maxlen=0)
    if film_path and team.current().leads:
        _save_films(film_path, whole.films)
    seconds = time.monotonic() - started
    return SampleResult(
        count, whole.calls, seconds, decoder.name, decoder.guidance, seed, images, texts
    )
