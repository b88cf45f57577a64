"""One statement's way through probe, plan, engine and finish."""
