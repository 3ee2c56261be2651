"""Ids, splits, views and shards, and sampling from them. The only package that imports DGL."""
