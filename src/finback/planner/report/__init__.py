"""Tells the user about a plan: its table, its reasons and its estimated speed."""
