"""The operations on advantages."""
