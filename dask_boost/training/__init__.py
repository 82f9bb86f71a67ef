"""A fit: what the client drives and what each rank runs."""
