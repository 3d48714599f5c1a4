"""MTP and DSpark: small models that draft tokens from the main model's hidden states."""
