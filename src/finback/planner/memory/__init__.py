"""Fits stages into memory: what each device may spend, and what a placement would take."""
