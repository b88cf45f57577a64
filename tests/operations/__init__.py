"""Edge values, and the statements that make the engine run each of its operations on them."""
