"""The server's side of the web page: its files, and the route that parses its Markdown."""

from finback.server.web_ui.files import WebUI

__all__ = ["WebUI"]
