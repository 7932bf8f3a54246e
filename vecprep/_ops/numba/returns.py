"""The operations on returns."""
