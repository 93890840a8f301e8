"""The commands `serve` and `explore`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from fairdraw.cli.options import AdapterName, AsJson, Device, Draft, LanguageModelName, Weights
from fairdraw.cli.output import show
from fairdraw.errors import UserError

Port = Annotated[int, Option(help="0 takes any that is free.")]


def serve(
    model: LanguageModelName,
    host: Annotated[str, Option(help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Port = 8000,
    token: Annotated[
        str | None, Option(envvar="FAIRDRAW_TOKEN", help="The API key that clients must give.")
    ] = None,
    name: Annotated[
        list[str] | None, Option(help="Another name that the model answers to; may repeat.")
    ] = None,
    key: Annotated[
        Path | None, Option("--key", metavar="KEY", help="Mark replies with this key.")
    ] = None,
    only_marked: Annotated[
        bool, Option("--only-marked", help="Refuse requests that cannot be marked.")
    ] = False,
    detect_limit: Annotated[int, Option(help="Detections a minute; 0 is none.")] = 10,
    adapter: AdapterName = None,
    draft: Draft = "auto",
    weights: Weights = "stored",
    batch_size: Annotated[int, Option(help="Texts that share a pass.")] = 8,
    queue: Annotated[int, Option(help="Texts that may wait.")] = 64,
    cache_tokens: Annotated[int, Option(help="Tokens of earlier turns to keep.")] = 8192,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Serve a language model to OpenAI's clients."""
    from fairdraw.server import serve

    serve(
        model,
        host=host,
        port=port,
        token=token,
        names=name or (),
        key=key,
        only_marked=only_marked,
        detect_limit=detect_limit,
        adapter=adapter,
        draft=draft,
        weights=weights,
        device=device,
        batch_size=batch_size,
        queue=queue,
        cache_tokens=cache_tokens,
        ready=lambda url: show(as_json, {"url": url, "model": model}, f"Serving {model} at {url}"),
    )


def explore(
    model: Annotated[
        str, Option(help="The language model.")
    ] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    draft: Annotated[
        str | None, Option(help="Its draft. Default: SmolLM2-135M; for another model, auto.")
    ] = None,
    diffusion: Annotated[
        str, Option(metavar="MODEL", help="A run of images or a DDPM checkpoint.")
    ] = "google/ddpm-cifar10-32",
    port: Port = 7860,
    browser: Annotated[bool, Option(help="Open the page in a browser.")] = True,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Open a local page that shows each method at work."""
    if not find_spec("gradio"):
        raise UserError("The explorer needs Gradio. Install it: pip install 'gradio>=6,<7'")
    from fairdraw.explorer import explore

    explore(
        model=model,
        draft=draft,
        diffusion=diffusion,
        port=port,
        browser=browser,
        device=device,
        ready=lambda url: show(as_json, {"url": url}, f"The explorer is at {url}. Ctrl-C ends it."),
    )
