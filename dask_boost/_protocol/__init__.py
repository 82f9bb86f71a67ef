"""What the client, the scheduler and the workers send each other."""
