"""Feeding damaged files to the readers."""
