"""The command line: flags in, a library call, a report out. One command a file."""
