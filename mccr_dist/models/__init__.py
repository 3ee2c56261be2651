"""The models, their losses and their registry. Nothing here knows of Ray or of a run's files."""
