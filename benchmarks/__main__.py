"""Every speed benchmark, one after the other. Run it on an idle machine; it takes over an hour on two cores."""

import subprocess
import sys

for name in ("top_n", "reader", "race", "whole_job", "two_workers", "warm_start", "scale", "gpu"):
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
