"""`pgwide demo`, and the throwaway processes that it shares with the tests and the benchmarks."""
