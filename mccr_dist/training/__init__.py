"""Batches, the loop and early stopping."""
