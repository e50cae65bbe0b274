"""The commands as Python functions. `cli/` calls them, and `docs/python.md` is their manual."""
