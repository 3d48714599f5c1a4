"""The memory that the forward pass's activations take. Imports no torch."""

from finback.core.config import Config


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
    return tokens * (2 * hidden + passing + expert_outputs)
