"""The item-item model: for each item, what a like of it adds to a few others."""
