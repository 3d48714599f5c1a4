"""The memory that the forward pass's activations take. Imports no torch."""

from finback.core.config import Config, Engram


def activation_bytes(
    config: Config, tokens: int, input_bytes: int, *, pieces: bool = False, alone: bool = False
) -> int:
    """An upper estimate of one step's activations, with room for fragmentation.

    `input_bytes` is the size of one value of a GEMM's input, which depends on the backend. With
    `pieces`, expert offload may hold a second set of the experts' outputs, where the queries were.
    Unless the stage is `alone`, the next step's hidden states are on their way to or from it.
    """
    hidden = 4 * config.hc_mult * config.hidden_size
    queries = input_bytes * config.heads * config.head_dim
    expert_outputs = 4 * (config.experts_used + 1) * config.hidden_size
    passing = 3 * queries
    if pieces:  # this backend's peak is in one sub-layer or the other, and never their sum
        activated = input_bytes * config.experts_used * config.expert_size
        passing = max(passing - expert_outputs, expert_outputs + 2 * activated)
    if config.sharing and config.engram:
        passing = max(passing, _engram_bytes(config, config.engram))
        # The copies are packed for a cut with the lists of the indexers, which last a whole step.
        lists = 4 * (config.index_top_k + config.sharing.candidate_blocks)
        passing += hidden + 3 * lists
    entering = 2 * 4 * config.hidden_size if alone else hidden  # the former: the embedding's rows
    return tokens * (hidden + entering + passing + expert_outputs)


def _engram_bytes(config: Config, engram: Engram) -> int:
    """A token's rows as they are decoded, and then its keys and its value."""
    values = max((len(table.primes) for table in engram.tables), default=0) * engram.row_values
    return 4 * (4 * values + (config.hc_mult + 1) * config.hidden_size)
