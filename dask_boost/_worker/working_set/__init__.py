"""Boosts on a sample of the rows that is drawn anew every few rounds. Start at ``model``."""
