"""Seeded fuzzers. Whatever the input, there is no crash and no hang."""
