"""Probes this machine: its devices, their free memory and their bandwidth."""
