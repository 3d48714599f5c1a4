"""Trains, exports and measures the bundled `demo` model. See docs/demo.md."""
