import pytest

from tests import helpers
from tests.evaluation.report.hostile import hostile_ratings


@pytest.fixture(scope="session")
def hostile_run(tmp_path_factory):
    """A published run whose every id, name and column name is hostile, and its ratings."""
    frame = hostile_ratings()
    settings = {"input.criteria": list(frame.columns[3:6]), "model.attention": "softmax", "item_item.weight": 0.25}
    return helpers.published(tmp_path_factory.mktemp("hostile"), frame, settings), frame
