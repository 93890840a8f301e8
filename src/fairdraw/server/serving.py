"""`serve`: from a model's name to a server that listens."""

from collections.abc import Callable, Sequence

from fairdraw.errors import UserError
from fairdraw.language import Engine, TextModel, generate, load_model
from fairdraw.language.engine import DEFAULT_CACHE_TOKENS, DEFAULT_QUEUE
from fairdraw.language.generation import DEFAULT_BATCH_SIZE
from fairdraw.language.model import Source
from fairdraw.server.app import DEFAULT_DETECT_LIMIT, check_options, create_app
from fairdraw.server.guards import is_loopback
from fairdraw.server.listening import listen, run
from fairdraw.watermark.keys import Key, as_key


def serve(
    model: TextModel | Source,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    names: Sequence[str] = (),
    key: Key | Source | None = None,
    only_marked: bool = False,
    detect_limit: int = DEFAULT_DETECT_LIMIT,
    adapter: Source | None = None,
    draft: Source = "auto",
    weights: str = "stored",
    device: str | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    queue: int = DEFAULT_QUEUE,
    cache_tokens: int = DEFAULT_CACHE_TOKENS,
    ready: Callable[[str], object] = lambda url: None,
) -> None:
    """Answer OpenAI's requests until interrupted.

    Args:
        token: What clients must give as their API key. Any host but loopback needs one.
        names: More names that the model answers to.
        key: A watermark key, or its file, to mark replies and to detect with.
        only_marked: Refuse sampling options that leave nothing to mark, such as temperature 0.
        detect_limit: Texts a minute that /v1/detect takes. 0 turns it off.
        adapter, draft, weights, device: As for `load_model`, if `model` is a name.
        batch_size, queue, cache_tokens: As for `Engine`.
        ready: Called with the base URL, once the model is loaded.
    """
    check_options(key is not None, only_marked, detect_limit, token)
    Engine.check(batch_size, queue, cache_tokens)
    if not (token or is_loopback(host)):
        raise UserError(f"Others could reach {host}. Set FAIRDRAW_TOKEN, or leave out --host.")
    secret = None if key is None else as_key(key)
    with listen(host, port) as listener:
        if not isinstance(model, TextModel):
            model = load_model(model, adapter=adapter, draft=draft, weights=weights, device=device)
        # The first client should not wait for kernels and templates to load.
        sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
        generate(model, "Hello", key=secret, max_tokens=6 if secret else 1, **sampling)  # type: ignore[arg-type]
        with Engine(model, batch_size, queue, cache_tokens) as engine:
            app = create_app(
                engine,
                key=secret,
                names=names,
                token=token,
                only_marked=only_marked,
                detect_limit=detect_limit,
            )
            run(app, listener, lambda url: ready(f"{url}/v1"))
