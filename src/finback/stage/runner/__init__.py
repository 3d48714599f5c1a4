"""The model runner: from a batch to a forward pass and its results, on one device."""
