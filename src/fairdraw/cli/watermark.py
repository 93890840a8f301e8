"""The commands `keygen` and `detect`."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fairdraw.cli.options import (
    AdapterName,
    AsJson,
    Device,
    Force,
    MinP,
    Raw,
    RepetitionPenalty,
    System,
    Temperature,
    TopK,
    TopP,
)
from fairdraw.cli.output import show
from fairdraw.errors import UserError

if TYPE_CHECKING:
    from fairdraw.language import Options
    from fairdraw.watermark import Detection


def keygen(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A language model. Only its tokenizer is fetched.")
    ],
    out: Annotated[Path, Option(metavar="KEY", help="The key file.")],
    layers: Annotated[
        int | None, Option(help="More give a stronger mark and less variety. Default: 30.")
    ] = None,
    context_width: Annotated[
        int | None, Option(help="The tokens that decide the next one's scores. Default: 4.")
    ] = None,
    from_transformers: Annotated[
        Path | None, Option(metavar="JSON", help="A SynthIDTextWatermarkingConfig to take over.")
    ] = None,
    marked_on: Annotated[
        str, Option(help="With --from-transformers: the device that it ran on, cpu or cuda.")
    ] = "cpu",
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Make a secret watermark key."""
    from fairdraw import watermark

    if not from_transformers:
        key = watermark.keygen(model, out, layers=layers, context_width=context_width, force=force)
    elif layers is None and context_width is None:
        key = watermark.key_from_transformers(
            model, from_transformers, out, device=marked_on, force=force
        )
    else:
        raise UserError(
            "--from-transformers sets the layers and the context width. Leave them out."
        )
    settings = {"layers": key.scores.layers, "context_width": key.scores.width}
    show(
        as_json,
        {"out": out, "fingerprint": key.fingerprint, "scheme": key.scheme, **settings},
        f"Wrote the key {key.fingerprint} to {out}. Keep it secret, and keep a copy: "
        "without it, no marked text can be detected.",
    )


def detect(
    file: Annotated[
        Path,
        Argument(
            metavar="FILE", help="A text, a folder of texts, a table, or - for standard input."
        ),
    ],
    key: Annotated[Path, Option("--key", metavar="KEY", help="The key file.")],
    level: Annotated[float, Option(help="The rate of false positives to allow.")] = 0.01,
    fdr: Annotated[
        bool, Option("--fdr", help="Let --level bound the share of false ones among the marked.")
    ] = False,
    column: Annotated[str, Option(help="A table's column of texts.")] = "text",
    out: Annotated[Path | None, Option(help="Also write a page of highlighted texts.")] = None,
    model: Annotated[
        str | None, Option(help="Use the model-aware test, which needs far fewer tokens.")
    ] = None,
    adapter: AdapterName = None,
    prompt: Annotated[
        str | None, Option(help="With --model: the prompt, where no table gives one.")
    ] = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    raw: Raw = False,
    system: System = None,
    device: Device = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Test texts for a key's watermark. Sampling options tell --model how they were generated."""
    from fairdraw.files.pages import check_page
    from fairdraw.files.texts import MAX_CHARACTERS, Text, read_texts
    from fairdraw.watermark import detect_many, load_key
    from fairdraw.watermark.detection import require_level
    from fairdraw.watermark.page import write_page

    options: Options = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "system": system,
    }
    given = (adapter, prompt, *options.values())
    if model is None and (raw or any(each is not None for each in given)):
        raise UserError(
            "The adapter, prompt and sampling options serve the model-aware test. Add --model."
        )
    require_level(level)
    if out:
        check_page(out, force)
    loaded = load_key(key)
    if str(file) == "-":
        typed = sys.stdin.read(MAX_CHARACTERS + 1).replace("\r\n", "\n")
        texts = iter([Text("standard input", typed)])
    else:
        texts = read_texts(file, column)
    predictor = None
    if model is not None:
        from fairdraw.language import Predictor, load_model

        loaded.require_own("The model-aware test")
        options["raw"] = raw
        reader = load_model(model, adapter=adapter, draft="none", device=device)
        predictor = Predictor(reader, **options)
    texts = (text._replace(prompt=text.prompt or prompt) for text in texts)
    results = _shown(detect_many(texts, loaded, level=level, fdr=fdr, model=predictor), as_json)
    if out:
        write_page(out, results, loaded)
    else:
        for _ in results:
            pass


def _shown(results: Iterable[Detection], as_json: bool) -> Iterator[Detection]:
    from fairdraw.watermark.page import summary

    verdicts: Counter[str] = Counter()
    for result in results:
        verdicts[result.verdict] += 1
        show(as_json, result.as_dict(), f"{result.name}: {summary(result)}")
        yield result
    if verdicts.total() > 1:
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in sorted(verdicts.items()))
        print(f"{verdicts.total():,} texts: {counts}.", file=sys.stderr)
