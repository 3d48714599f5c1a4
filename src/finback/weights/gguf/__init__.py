"""GGUF files, single or in parts: their headers, metadata and tensors."""
