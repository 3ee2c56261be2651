import numpy as np


def log(**columns):
    """A CSV of 400 distinct pairs with these further columns. None leaves one out."""
    columns = {"user": np.arange(400) // 10, "item": np.arange(400) * 7 % 31} | columns
    rows = zip(*(column for column in columns.values() if column is not None), strict=True)
    return "\n".join(
        ",".join(map(str, row)) for row in [[name for name in columns if columns[name] is not None], *rows]
    )
