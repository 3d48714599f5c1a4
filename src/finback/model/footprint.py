"""The memory that the forward pass's activations take. Imports no torch."""

from finback.core.config import Config

_DECODING_BYTES = 11  # the most that a value of an Engram row takes while torch dequantises it


def activation_bytes(
    config: Config, tokens: int, input_bytes: int, *, tranches: bool = False, alone: bool = False
) -> int:
    """An upper estimate of one step's activations, with room for fragmentation.

    `input_bytes` is the size of one value of a GEMM's input, which depends on the backend. With
    `tranches`, expert offload may hold a second set of experts' outputs, where the queries were.
    Unless the stage is `alone`, the next step's hidden states are on their way to or from it.
    """
    hidden = 4 * config.hc_mult * config.hidden_size
    queries = input_bytes * config.heads * config.head_dim
    expert_outputs = 4 * (config.experts_used + 1) * config.hidden_size
    passing = 3 * queries
    if tranches:  # this backend's peak is in one sub-layer or the other, and never their sum
        activated = input_bytes * config.experts_used * config.expert_size
        passing = max(passing - expert_outputs, expert_outputs + 2 * activated)
    if config.engram:  # its rows as an input, in two orders, and its keys and its value
        keys = hidden + 4 * config.hidden_size
        passing = max(passing, 2 * input_bytes * _engram_values(config) + keys)
    own = hidden + passing + expert_outputs + _list_bytes(config)
    return tokens * own + torch_bytes(config, tokens, alone=alone)


def torch_bytes(config: Config, tokens: int, *, alone: bool) -> int:
    """The part of a step's activations that no kernel makes, and so no expert cache can lend."""
    hidden = 4 * config.hc_mult * config.hidden_size
    engram = _DECODING_BYTES * _engram_values(config)
    if alone:  # the embedding's rows, which are gone before Engram's come
        return tokens * max(2 * 4 * config.hidden_size, engram)
    if config.sharing is None:
        return tokens * hidden
    # V4.1 unpacks what crosses a cut into tensors of its own, and packs it again for the next.
    carried = hidden + _list_bytes(config)
    return tokens * (2 * carried + max(engram, carried))


def _list_bytes(config: Config) -> int:
    """A token's top k and candidates, which V4.1's layers share for a whole step."""
    return 4 * (config.index_top_k + config.sharing.candidate_blocks) if config.sharing else 0


def _engram_values(config: Config) -> int:
    """The values in the rows that a token reads from one table."""
    if (engram := config.engram) is None:
        return 0
    return max((len(table.primes) for table in engram.tables), default=0) * engram.row_values
