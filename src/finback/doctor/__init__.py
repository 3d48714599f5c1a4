"""Finds broken installs and names their fixes, for `finback doctor` and before each load."""
