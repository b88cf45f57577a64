"""Keeping a copy current from the change stream. README.md explains folding and merging."""
