"""Speculative decoding: where drafts come from, and how many to verify. No answer depends on it."""
