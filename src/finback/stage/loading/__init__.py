"""Reads a stage's weights from the file onto its device."""
