import graphlib
import subprocess
import sys

import grimp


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
