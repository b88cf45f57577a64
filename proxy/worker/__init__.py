"""The worker process, which has the caches, the engine and the accelerator. No session depends on it."""
