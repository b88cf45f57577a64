"""Listening, client sessions and their relay, cache commands, and the command line."""
