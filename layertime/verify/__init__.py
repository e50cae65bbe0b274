"""Decides whether values are right. Nothing else does."""
