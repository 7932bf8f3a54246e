"""The operations on replay."""
