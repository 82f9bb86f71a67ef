"""Checks the user's collections, converts partitions to blocks, and records what they held."""
