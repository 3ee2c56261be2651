"""Column names, in one place."""

USER = "user_id"
ITEM = "item_id"
OVERALL = "overall"
TIME = "time"
ORDER = "order"
ITEM_NAME = "item_name"
WEIGHT = "weight"
# Of cleaned rows. The space keeps each name apart from every criterion's.
KIND = "event kind"
RATED = "has rating"
LATER = "later row"
RATING = "rating"
"""The kind of every row that has an overall rating."""

RANK = "rank"
SCORE = "score"
SOURCE = "source"
FROM_MODEL = "model"
FROM_FALLBACK = "fallback"
FROM_SLOT = "new_item"
FROM_REPEAT = "repeat"
SIMILAR_ITEM = "similar_item_id"
BECAUSE = "because_item_id"
REASON = "reason"


def criterion_score(criterion: str) -> str:
    """The list column that holds an item's score on one criterion."""
    return f"{SCORE}_{criterion}"


def predicted(view: str) -> str:
    """The list column that holds the predicted rating of `overall` or a criterion."""
    return f"predicted_{view}"
