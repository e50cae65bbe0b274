"""Renders results. Every report is a pure function of them."""
