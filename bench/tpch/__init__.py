"""A workload derived from TPC-H: eight tables and 22 queries.

The schema and the query texts are those of the TPC Benchmark H specification, by the Transaction Processing
Performance Council (TPC), whose trademark TPC-H is. The results are not audited TPC results, and cannot be
compared with published ones: there are no refresh functions and no throughput test, and the rules forbid caches.
"""
