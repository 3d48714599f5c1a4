"""Code that tests in several packages share."""
