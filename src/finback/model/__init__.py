"""DeepSeek V4's forward pass, written once against `ops`, and its KV cache."""
