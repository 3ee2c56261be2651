"""Predicted ratings, for the overall and every criterion at once.

In each column's standard deviations, a rating is an item's effect, plus a user's, plus a match of factors that all
columns share. A node's effects are shrunk together, by their covariance, so a column with few ratings borrows from the
others. Only the items' side is stored: a user's is worked out from their ratings, so new users need no training.
"""

from mccr_dist.models.predicted_ratings.component import PredictedRatings, validation_errors
from mccr_dist.models.predicted_ratings.model import RatingModel

__all__ = ["PredictedRatings", "RatingModel", "validation_errors"]
