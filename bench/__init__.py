"""Benchmarks. The modules here measure any workload; each subpackage supplies one, with its data."""
