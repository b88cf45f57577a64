"""SQL and a catalog in, a plan or a typed refusal out. No I/O. See README.md beside this file."""
