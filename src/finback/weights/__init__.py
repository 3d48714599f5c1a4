"""Model files: reading them, checking them and writing synthetic ones. Imports no torch."""
