"""What the protocols share: request fields, a conversation, and the model's turn in it."""
