"""The plumbing under every route: keys, limits, bodies, streaming, errors and the access log."""
