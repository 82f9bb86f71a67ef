"""Shows a running fit on the client. Everything here only listens to events."""
