"""The kernel: engine queries evaluated by NumPy, on rows that are too few to be worth DuckDB's planning."""
