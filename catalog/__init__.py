"""What is known: tables, types, keys, and the cache definitions that users made."""
