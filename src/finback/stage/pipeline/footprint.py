"""The host memory that hidden states take as they leave a GPU. Imports no torch."""

MAX_TRANSFERS = 2  # of prompts, waiting for the next lane or for a link


def pinned_bytes(largest: int) -> int:
    """The most that stays pinned for one lane's transfers, each of at most `largest` bytes.

    torch rounds a pinned block up to a power of two, and keeps it for another of that size. So
    steps of all sizes leave behind up to twice what the largest ones take.
    """
    return 2 * MAX_TRANSFERS * (1 << (largest - 1).bit_length())
