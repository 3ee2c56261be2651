"""What is done to an output between runs: rolling back, forgetting users, and removing old runs."""
