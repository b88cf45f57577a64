"""The kernel against DuckDB, in this process."""
