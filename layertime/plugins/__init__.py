"""Engines and layers that users write. `docs/plugins.md` is their manual."""
