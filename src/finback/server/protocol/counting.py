"""How far the routes that only tokenize will go.

Clients use them to learn by how much a text is too long, so they do not stop at the context.
"""

from finback.chat.length import TokenLimit
from finback.server.http.admission import Job
from finback.server.http.body import LARGE_BYTES

MAX_COUNTED_TOKENS = 2**20
"""The most tokens that are counted or decoded, if the context is shorter."""


def counting_limit(job: Job, body: bytes) -> TokenLimit:
    """Return the limit for a request that generates nothing. A large body must fit the context."""
    if len(body) > LARGE_BYTES:
        return job.limit
    return TokenLimit(max(job.limit.tokens, MAX_COUNTED_TOKENS), job.ctx)
