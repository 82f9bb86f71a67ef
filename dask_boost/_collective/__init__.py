"""XGBoost's communicator: how ranks join it, and how their links are encrypted and interrupted."""
