"""Runs nets and takes samples. Nothing here prints."""
