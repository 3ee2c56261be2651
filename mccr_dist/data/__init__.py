"""Ids, splits, views and shards: the ratings as they are stored for training."""
