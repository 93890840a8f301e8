"""A server of a language model, with OpenAI's interface."""

from fairdraw.server.app import create_app
from fairdraw.server.serving import serve

__all__ = ["create_app", "serve"]
