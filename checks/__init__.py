"""Commands for the checks that take too long, or need too much, for `make test`."""
