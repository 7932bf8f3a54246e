"""Python runs this as each child process starts: xdist's workers, Ray's, and the tests' own."""

import gc

# Importing torch and RLlib makes millions of objects that stay, and a quarter of the time that it
# takes would go into full collections. Young objects are collected as often as ever.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
