"""A small shop with the awkward parts of a real schema, caches over it, and queries as text files."""
