"""What a model knows about its columns and classes, and changes to its JSON. Any process."""
