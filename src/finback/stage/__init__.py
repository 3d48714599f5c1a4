"""A range of layers on one device, with everything that it needs to run."""
