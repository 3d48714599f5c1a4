"""The server's side of the web page: its files, and the route that parses its Markdown."""

from finback.server.page.files import Page

__all__ = ["Page"]
