"""DeepSeek V4's forward pass, written once against `ops`, and the layout of its state."""
