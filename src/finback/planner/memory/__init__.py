"""The memory model: what each device may spend, and what a placement would take."""
