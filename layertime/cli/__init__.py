"""The command line: words in, one call to `api/`, a report out."""
