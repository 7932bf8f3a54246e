"""The operations on moments."""
