"""The layout of a *doorbell*: i64 words of pinned memory by which a GPU asks the CPU for work.

The GPU writes a request, and then counts it in `RUNG`. When the work is done, the CPU copies that
count to `ANSWERED`. One request is open at a time. Each side writes cache lines of its own.
"""

RUNG = 0
LAYER = 1  # the request's row in the CPU's table of work
COUNT = 2  # how many tokens or reads it has
GAVE_UP = 3  # not 0 once the GPU has stopped waiting for an answer

ANSWERED = 16
NANOSECONDS = 17  # that the last request took

WORDS = 32

FIRST_SPARE = -2
"""In a table of host slots, -1 stands for none, and `FIRST_SPARE - n` for spare slot n."""
