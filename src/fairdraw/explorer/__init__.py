"""A local page that shows each method at work. It needs the extra `explore`."""

from fairdraw.explorer.page import explore

__all__ = ["explore"]
