"""The change stream: publishing tables, holding a slot, and knowing when every commit has arrived."""
