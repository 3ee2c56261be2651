import pytest

import mccr_dist
from mccr_dist.config.loading import merge
from tests.helpers import SMALL
from tests.serving.site import CATALOGUE, JOB, RATINGS


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The published run `first` of a site with rules and odd ids, which no test may change."""
    output = tmp_path_factory.mktemp("site") / "out"
    job = merge(SMALL, JOB, {"run_id": "first"})
    return mccr_dist.run(job, input=RATINGS, items=CATALOGUE, output=output, progress=False)
