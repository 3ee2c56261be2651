"""Repeats: how likely a user is to take an item that they already have, against anything new."""
