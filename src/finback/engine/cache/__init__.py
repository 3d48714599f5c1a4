"""The prefix cache: saved KV cache in the page pool, in host memory and on disk."""
