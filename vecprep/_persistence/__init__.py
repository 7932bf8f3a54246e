"""How objects are saved, loaded and pickled, safely beside threads and Ctrl-C."""
