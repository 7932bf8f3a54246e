"""Envs, subjects and harnesses that tests, checks and benchmarks share."""
