"""Chooses the back end for a device, and tests it before a model depends on it."""
