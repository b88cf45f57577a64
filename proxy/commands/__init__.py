"""The cache commands: their syntax, their effects and their result tables."""
