"""The stages of a run, and the driver that takes a run through them."""
