"""`mccr show` ends soon after it has read, so any work left to a thread of Arrow's would meet an exiting Python."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

OUTPUT = Path(__file__).parents[1] / "fixtures/format-1/output"
# Each forked `show` shares one core with Arrow's threads, which get the lowest priority and so lag behind it.
# A reader that lends them Python's memory aborts in about one of eight.
SCRIPT = """
import json, os, resource, sys
import pandas, pyarrow.parquet
import mccr_dist.cli, mccr_dist.config, mccr_dist.recommender

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
output, codes = sys.argv[1], []
for _ in range(int(sys.argv[2])):
    if not (child := os.fork()):
        pyarrow.parquet.read_table(f"{output}/runs/second/topn")
        for thread in {*map(int, os.listdir("/proc/self/task"))} - {os.getpid()}:
            os.setpriority(os.PRIO_PROCESS, thread, 19)
        sys.argv = ["mccr", "show", output, "u0"]
        mccr_dist.cli.main()
    codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(json.dumps(codes))
"""


@pytest.mark.faults
@pytest.mark.skipif(sys.platform != "linux", reason="sets the priority of single threads")
def test_show_exits_0_however_late_arrows_threads_are():
    done = subprocess.run([sys.executable, "-c", SCRIPT, OUTPUT, "100"], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [0] * 100, done.stderr
