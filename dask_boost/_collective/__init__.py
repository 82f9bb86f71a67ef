"""XGBoost's tracker and communicator, and all that it takes to interrupt them."""
