"""The operations on images."""
