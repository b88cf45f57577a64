"""Row changes of every kind reach a cache, both folded in at a read and merged."""
