"""The Star Schema Benchmark (O'Neil, O'Neil and Chen): one fact table, four dimensions, 13 queries."""
