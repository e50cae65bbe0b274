"""Helpers that know nothing of nets."""
