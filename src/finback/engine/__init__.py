"""Schedules requests into steps. Works on token ids, and knows nothing of text or devices.

1. `engine.py` checks a request on the caller's thread, and queues it for `loop.py`.
2. `loop.py` asks `scheduler.py` for each step's spans, and launches them with `Stage.step`.
   `stage/__init__.py` follows them from there.
3. `request.py` hands each result's tokens to the `Generation` in `generation.py`, which the caller
   reads.

A step is *launched* when a stage is given it, and *read* when the loop has waited for its result.
In between, it is *in flight* or *unread*.
"""
