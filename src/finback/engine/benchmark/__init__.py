"""The measurements of `finback bench`, which are all taken from ordinary requests."""
