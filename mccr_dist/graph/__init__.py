"""A shard as a graph, and sampling from it. The only package that imports DGL."""
