"""The `finback` command: flags, progress bars and the terminal. Knows nothing of tensors."""
