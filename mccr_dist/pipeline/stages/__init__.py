"""A module for each stage, with a function of the stage's name."""
