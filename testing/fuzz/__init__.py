"""Damaged files for the state loader and the readers of other libraries' files."""
