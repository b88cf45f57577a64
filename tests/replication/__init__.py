"""Caches that follow every commit, and those that cannot."""
