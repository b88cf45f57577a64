"""The cache commands as a relay knows them: their first words, and their result tables. The worker runs them."""
