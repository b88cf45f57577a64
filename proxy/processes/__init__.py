"""The processes of `pgwide serve`: starting and watching them, and how they talk to each other."""
