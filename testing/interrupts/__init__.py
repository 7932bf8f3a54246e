"""No change is cut in half, by Ctrl-C or for a save in another thread. `checks.stress` runs it."""
