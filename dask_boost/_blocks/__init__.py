"""Blocks, the form in which every process holds rows, and operations on their arrays."""
