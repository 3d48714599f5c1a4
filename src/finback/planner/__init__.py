"""Looks at the machine and decides where a model runs. `place.place` does all of it.

Facts are gathered in `hardware`, `host` and `install`. All the rest are pure functions of them.
"""
