import graphlib
import importlib
import inspect
import json
import os
import pkgutil
import subprocess
import sys
import types
from pathlib import Path

import grimp
import pytest

import mccr_dist
from mccr_dist.models.registry import MODELS
from mccr_dist.moved import MOVED
from tests.helpers import UNDATED, assert_valid_lists, lists_of, published, synthetic

PACKAGE = Path(mccr_dist.__file__).parent


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("mccr_dist", cache_dir=None)
    order = graphlib.TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in graph.modules})
    assert set(order.static_order()) == graph.modules


def test_checking_a_job_imports_neither_torch_nor_another_model():
    code = "import sys, mccr_dist.api; mccr_dist.api.build_job({'model.dim': 8}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "ray", "mccr_dist.research"} & set(loaded)


def test_the_cronjobs_command_keeps_its_name():
    command = [sys.executable, "-m", "mccr_dist.pipeline.nightly", "--help"]
    assert "The suspended RayJob" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def python(code, *arguments, cwd=None):
    """What the code prints in a new process."""
    paths = os.pathsep.join([str(PACKAGE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    command, environment = [sys.executable, "-c", code, *map(str, arguments)], os.environ | {"PYTHONPATH": paths}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def modules_in(folder):
    paths = (file.relative_to(PACKAGE.parent).with_suffix("") for file in folder.rglob("*.py"))
    return sorted(".".join(path.parts).removesuffix(".__init__") for path in paths if path.name != "__main__")


# Other libraries stay loaded from one module to the next, which is what makes this quick.
EACH_FIRST = """
import importlib, json, sys

failures = {}
for name in sys.argv[1:]:
    for loaded in [one for one in sys.modules if one.partition(".")[0] == "mccr_dist"]:
        del sys.modules[loaded]
    sys.meta_path[:] = [one for one in sys.meta_path if not type(one).__module__.startswith("mccr_dist")]
    try:
        importlib.import_module(name)
    except Exception as error:
        failures[name] = repr(error)
print(json.dumps(failures))
"""


def test_every_module_can_be_the_first_to_be_imported():
    modules = modules_in(PACKAGE)
    assert "mccr_dist.models.base" in modules
    assert json.loads(python(EACH_FIRST, *modules)) == {}


RUN = """
import sys
from mccr_dist.cli import main

try:
    main()
except SystemExit as ended:
    assert not ended.code
print(*sys.modules)
"""


def test_a_default_run_imports_nothing_from_research(tmp_path):
    synthetic().to_parquet(tmp_path / "ratings.parquet")
    words = "run --input ratings.parquet --output out --engine local --set train.max_steps=2 --set train.threads=1"
    loaded = python(RUN, *words.split(), cwd=tmp_path).split()
    assert (tmp_path / "out/latest.json").exists() and "mccr_dist.models.base" in loaded
    assert [name for name in loaded if name.startswith("mccr_dist.research")] == []


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_an_old_name_gives_the_very_same_module(old, new):
    old, new = f"mccr_dist.{old}", f"mccr_dist.{new}"
    for name in {new, *modules_in(PACKAGE.parent / new.replace(".", "/"))}:
        module = importlib.import_module(name.replace(new, old))
        assert module is importlib.import_module(name) and module.__spec__.name == name


@pytest.mark.parametrize(
    "name",
    [
        *(f"mccr_dist:{name}" for name in ("Recommender", "compare", "refresh", "run", "tune")),
        "mccr_dist.config.reference",
        "mccr_dist.config.stored",
        "mccr_dist.models.base:Fitted",
        "mccr_dist.models.base:Model",
        "mccr_dist.models.comparators.cfm:Cfm",
        "mccr_dist.models.comparators.network:NetworkModel",
        "mccr_dist.models.encoder:Encoder",
        "mccr_dist.models.graph_model:GraphModel",
        "mccr_dist.models.ngcf:Ngcf",
        "mccr_dist.models.registry:MODELS",
        "mccr_dist.ranking:top_n",
        "mccr_dist.ranking.scorer:OffsetScorer",
    ],
)
def test_what_a_releases_docs_named_is_still_there(name):
    found = pkgutil.resolve_name(name)
    assert inspect.ismodule(found) == (":" not in name)


# Word for word from docs/architecture.md of e8f0bbf. People have copied it, so it must not follow a change.
MOST_RATED = """
from mccr_dist.models.base import Fitted, Model
from mccr_dist.ranking.scorer import OffsetScorer


class MostRated(Model):
    def fit(self, fitting):
        counts = {name: data.graph.item_degrees(data.with_validation) for name, data in fitting.datasets.items()}
        return Fitted({name: {"ratings": found[:, -1]} for name, found in counts.items()})

    def scorer(self, weights, data):
        return OffsetScorer(weights["ratings"])
"""


@pytest.mark.parametrize("split", [{}, UNDATED], ids=["dated", "undated"])
def test_the_model_that_a_releases_docs_showed_runs_unchanged(tmp_path, monkeypatch, split):
    module, frame = types.ModuleType("most_rated"), synthetic()
    exec(MOST_RATED, vars(module))
    monkeypatch.setitem(sys.modules, "most_rated", module)
    monkeypatch.setitem(MODELS, "most-rated", "most_rated:MostRated")
    result = published(tmp_path, frame, split, {"model.encoder": "most-rated"})
    for lists in (lists_of(result), lists_of(mccr_dist.refresh(output=result.output, progress=False))):
        assert_valid_lists(lists, frame, 10)
        personal = lists.query("source == 'model'")
        assert len(personal) > len(lists) / 2
        assert personal.score.tolist() == personal.item_id.map(frame.item_id.value_counts()).tolist()
