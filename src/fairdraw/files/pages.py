"""Self-contained HTML pages, which run no script and fetch nothing."""

import base64
import io
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from fairdraw.errors import UserError
from fairdraw.files.atomic import atomic_path, refuse_overwrite

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
_STYLE = """
body { font: 16px/1.6 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em;
  color: #111; background: #fff; overflow-wrap: break-word }
table { border-collapse: collapse } figure { margin: 2em 0 } img { max-width: 100% }
th, td { padding: .3em .6em; border-bottom: 1px solid #ddd; text-align: left }
.number { white-space: nowrap; text-align: right } pre { white-space: pre-wrap }
"""


def check_page(path: Path, force: bool) -> None:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UserError(f"Cannot write a page to {path}. Name an .html file.")
    refuse_overwrite(path, force)


def embedded(kind: str, content: bytes) -> str:
    """An address that holds its own content."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def as_png(figure: "Figure", dpi: int = 100) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=dpi)
    return file.getvalue()


def picture_of(figure: "Figure", description: str) -> str:
    """Sharp on dense screens too."""
    source, width = embedded("image/png", as_png(figure, 150)), round(96 * figure.get_figwidth())
    return f'<img alt="{escape(description)}" width="{width}" src="{source}">'


def write_page(path: Path, title: str, parts: Iterable[str], style: str = "") -> None:
    """`title` is text, and `parts` are HTML."""
    with atomic_path(path) as staged, staged.open("w", encoding="utf-8", errors="replace") as file:
        file.write(
            f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
            f'<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
            f"<title>{escape(title)}</title><style>{_STYLE}{style}</style></head>\n"
            f"<body><h1>{escape(title)}</h1>\n"
        )
        file.writelines(parts)
        file.write("</body></html>\n")
