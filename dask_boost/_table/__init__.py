"""The client's side of a matrix: the table that was read, the views of it, and who owns them."""
