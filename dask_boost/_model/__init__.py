"""What a model records of its columns and classes, and edits to its JSON. Used in any process."""
