"""Engram's tables, which stay on the host: whole in RAM, or on the disk behind a cache of rows."""
