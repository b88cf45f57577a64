"""The cached data: the engine, mirrors of source tables, wide tables, and their freshness."""
