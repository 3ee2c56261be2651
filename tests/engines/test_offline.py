"""The demo on embedded Ray, in a network namespace with only loopback, with every address that it tries recorded."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.services

NAMESPACE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
ONLY_LOOPBACK = [*NAMESPACE, "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
STRACE = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-e", "signal=none"]
RESOLVER = Path("/etc/resolv.conf")
ADDRESS = re.compile(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')


def is_this_machine(host):
    address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    return address.is_loopback or address.is_unspecified


def test_the_demo_needs_no_network_and_tries_no_outside_address(tmp_path):
    if missing := [program for program in ("unshare", "ip", "strace") if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")
    traced = [*ONLY_LOOPBACK, *STRACE, "-s", "80", "-o", tmp_path / "trace"]
    if subprocess.run([*traced, "true"], capture_output=True, check=False).returncode:
        pytest.skip("network namespaces or tracing are not allowed here")

    # Without the settings that the tests give Ray, so that the product has to apply its own.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_", "AWS_"))}
    demo = [sys.executable, "-m", "mccr_dist", "demo", "--output", tmp_path / "demo"]
    done = subprocess.run([*traced, *demo], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "recall@20" in done.stdout and "Their list" in done.stdout
    assert f"rank 0 of {min(os.cpu_count(), 2)}" in done.stderr

    tried = {(host, int(port)) for port, host in ADDRESS.findall((tmp_path / "trace").read_text(errors="replace"))}
    assert len(tried) > 3, "Ray's processes talk to each other over loopback, and the trace should show it"
    # torch's rendezvous store asks the machine's own name servers for the name of a loopback address.
    name_servers = {(host, 53) for host in re.findall(r"^nameserver\s+(\S+)", RESOLVER.read_text(), re.MULTILINE)}
    assert {(host, port) for host, port in tried if not is_this_machine(host)} <= name_servers
