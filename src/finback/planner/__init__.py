"""Looks at the machine and decides where a model runs. `place.place` does all of it.

Facts are gathered in `hardware` and `install`; `plan` and `doctor` are pure functions of them.
"""
