"""Turning embeddings into ranked lists."""

from mccr_dist.ranking.topn import top_n

__all__ = ["top_n"]
