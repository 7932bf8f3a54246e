collect_ignore = ["overriding.py"]  # or the search for doctests would import it
