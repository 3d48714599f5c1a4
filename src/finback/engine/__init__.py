"""Schedules requests into steps. Works on token ids, and knows nothing of text or devices."""
