"""Real clients get PostgreSQL's own answers through the proxy, and get them from a cache."""
