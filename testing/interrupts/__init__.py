"""Trials of atomicity: neither Ctrl-C nor a save in another thread sees half of a change."""
