"""The operations that the model is written against, and the backends that implement them."""
