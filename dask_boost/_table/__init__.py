"""The client's record of a matrix, and of the rows that a subset or a fold selects from it."""
