"""Shows a fit while it runs. Everything here only listens to its events."""
