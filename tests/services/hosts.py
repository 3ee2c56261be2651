"""Several hosts on one machine. Each has its own network, name, /etc/hosts and scratch folder, and no way out."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.services.minio import Minio


class Host:
    """Its namespaces end with the process that holds them. `scratch` is `folder` inside, and empty outside."""

    def __init__(self, name, address, folder, scratch):
        self.name, self.address, self.folder = name, address, folder
        folder.mkdir()
        # As Debian and Ubuntu write it.
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        mounts = f'mount --bind "$0" {scratch} && for f in hosts resolv.conf; do mount --bind "$0/$f" /etc/$f; done'
        script = f"hostname {name} && ip link set lo up && {mounts} && echo ready && read line"
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", script, folder]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self.holder.stdout.readline() == "ready\n"

    def command(self, *words):
        enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={self.folder}", *words]

    def attempt(self, *words, env=None):
        return subprocess.run(self.command(*words), env=os.environ | (env or {}), capture_output=True, text=True)

    def __call__(self, *words, env=None):
        done = self.attempt(*words, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def runs(self, process):
        return Path(f"/proc/{process.pid}/ns/net").readlink() == Path(f"/proc/{self.holder.pid}/ns/net").readlink()


class Network:
    """The host `storage` has the switch that joins the others, and MinIO."""

    def __init__(self, stack):
        self._stack, self._count = stack, 0
        # Short, because Ray's sockets are below it.
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="h", dir="/tmp")))
        self.scratch = self._folder / "s"
        self.scratch.mkdir()
        self.storage = self._host("storage")
        self.storage("ip", "link", "add", "switch", "up", "type", "bridge")
        self.storage("ip", "address", "add", f"{self.storage.address}/24", "dev", "switch")
        self.minio = stack.enter_context(_RemoteMinio(self.storage))

    def add(self, name):
        host = self._host(name)
        self.storage("ip", "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", str(host.holder.pid))
        self.storage("ip", "link", "set", name, "up", "master", "switch")
        host("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
        host("ip", "link", "set", "eth0", "up")
        return host

    def cut(self, host):
        """Its packets are lost, and nobody is told."""
        self.storage("ip", "link", "set", host.name, "nomaster")

    def restore(self, host):
        self.storage("ip", "link", "set", host.name, "master", "switch")

    def s3(self, method, *arguments):
        """Call a method of s3fs, beside MinIO."""
        code = f"import json, s3fs, sys; s3fs.S3FileSystem().{method}(*json.loads(sys.argv[1]))"
        self.storage(sys.executable, "-c", code, json.dumps(arguments, default=str), env=self.minio.env)

    def _host(self, name):
        self._count += 1
        host = Host(name, f"10.77.0.{self._count}", self._folder / name, self.scratch)
        self._stack.enter_context(host.holder)
        return host


class _RemoteMinio(Minio):
    def __init__(self, host):
        super().__init__(host.folder, host.address)
        self._command = host.command(*self._command)
        probe = f"import urllib.request; urllib.request.urlopen('{self.endpoint}/minio/health/cluster')"
        self._ready = lambda: host.attempt(sys.executable, "-S", "-c", probe).returncode == 0


@contextmanager
def network():
    if os.geteuid() or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("needs root and iproute2, to make network namespaces")
    with ExitStack() as stack:
        yield Network(stack)
