"""The memory that the forward pass's activations take. Imports no torch."""

from finback.core.config import Config, Engram


def activation_bytes(config: Config, tokens: int, input_bytes: int, *, pieces: bool = False) -> int:
    """An upper estimate of one step's activations, with room for fragmentation.

    `input_bytes` is the size of one value of a GEMM's input, which depends on the backend. With
    `pieces`, expert offload may hold a second set of the experts' outputs, where the queries were.
    """
    hidden = 4 * config.hc_mult * config.hidden_size
    queries = input_bytes * config.heads * config.head_dim
    expert_outputs = 4 * (config.experts_used + 1) * config.hidden_size
    # The second copy of the hidden states is the next step's, on its way in from another stage.
    passing = max(3 * queries, 3 * expert_outputs // 2 if pieces else 0)
    if config.sharing and config.engram:
        passing = max(passing, _engram_bytes(config, config.engram))
        # The copies are packed for a cut with the lists of the indexers, which last a whole step.
        lists = 4 * (config.index_top_k + config.sharing.candidate_blocks)
        passing += hidden + 3 * lists
    return tokens * (2 * hidden + passing + expert_outputs)


def _engram_bytes(config: Config, engram: Engram) -> int:
    """A token's rows as they are decoded, and then its keys and its value."""
    values = max((len(table.primes) for table in engram.tables), default=0) * engram.row_values
    return 4 * (4 * values + (config.hc_mult + 1) * config.hidden_size)
