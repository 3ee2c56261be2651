"""The guard on accuracy: default settings on real ratings, judged by the independent scorer."""

from mccr_dist import api
from tests.helpers import reference_scores

EASE = {"recall": 0.2583, "ndcg": 0.1976}


def test_default_settings_beat_ease_on_yahoo_movies(tmp_path, shared):
    dataset = shared / "data/yahoo-movies"
    api.run(input=dataset / "train.parquet", output=tmp_path, engine="local", progress=False)
    found = reference_scores(shared, tmp_path, dataset)
    assert found["faults"] == {}
    assert found["recall"] > EASE["recall"] and found["ndcg"] > EASE["ndcg"], found
