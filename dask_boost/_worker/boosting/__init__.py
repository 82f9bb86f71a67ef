"""The boosting loop, which runs on each rank."""
