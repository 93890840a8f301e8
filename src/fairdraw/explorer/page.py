"""`explore`: the tabs as one page, on this machine only."""

import os
import tempfile
import webbrowser
from collections.abc import Callable

import gradio as gr
from fastapi import FastAPI

from fairdraw.explorer import images, marks, tables, tuning, writing
from fairdraw.explorer.models import DIFFUSION, LANGUAGE, Models
from fairdraw.explorer.parts import STYLE
from fairdraw.server.guards import Gate
from fairdraw.server.listening import listen, run
from fairdraw.watermark.page import STYLE as MARKS_STYLE

_LARGEST_FILE = "1gb"
# Whatever a later Gradio adds, the browser fetches from nowhere else.
_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'none'"


def build(models: Models) -> FastAPI:
    with gr.Blocks(title="fairdraw explorer", analytics_enabled=False, fill_width=True) as blocks:
        gr.Markdown("# fairdraw explorer\nA model is downloaded when a tab first needs it.")
        for title, fill in (
            ("Noising", images.noising_tab),
            ("Denoising", images.denoising_tab),
            ("Tokens", writing.tokens_tab),
            ("Sampling", writing.sampling_tab),
            ("Speculation", writing.speculation_tab),
            ("Watermark", marks.tab),
            ("Tuning", tuning.tab),
            ("Intervals", tables.tab),
        ):
            with gr.Tab(title):
                fill(models)
    app = FastAPI(openapi_url=None)
    app.add_middleware(Gate)
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    return gr.mount_gradio_app(
        app,
        blocks,
        "/",
        footer_links=[],
        run_history=False,
        max_file_size=_LARGEST_FILE,
        ssr_mode=False,
        enable_monitoring=False,
        theme=theme,
        css=STYLE + MARKS_STYLE,
    )


def explore(
    *,
    model: str = LANGUAGE,
    draft: str | None = None,
    diffusion: str = DIFFUSION,
    port: int = 7860,
    browser: bool = True,
    device: str | None = None,
    ready: Callable[[str], object] = lambda url: None,
) -> None:
    """Serve the page on loopback until interrupted. `ready` is called with its address."""

    def announce(url: str) -> None:
        ready(url)
        if browser:
            webbrowser.open(url)

    # Gradio would leave dropped files in a folder that all users of the machine can read.
    with (
        listen("127.0.0.1", port) as listener,
        tempfile.TemporaryDirectory(prefix="fairdraw-explorer-") as uploads,
    ):
        os.environ |= {"GRADIO_TEMP_DIR": uploads, "GRADIO_ANALYTICS_ENABLED": "False"}
        app = build(Models(model, draft, diffusion, device))
        run(app, listener, announce, [("Content-Security-Policy", _POLICY)])
