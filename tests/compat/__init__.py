"""Tests that need packages which cannot share the main environment. `make compat` runs them."""
