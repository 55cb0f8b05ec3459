"""A system of its own under a real systemd, with dogear installed in it. See boot_systemd."""

import ctypes
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from support.servers import PATIENCE_S, Gateway, program, wait_for

PROBE = "mount -t cgroup2 cgroup2 /sys/fs/cgroup && test -w /sys/fs/cgroup"
OWN_SERVER = """
[Service]
User=user
WorkingDirectory=~
StandardError=append:/shared/own-log
ExecStart=dogear serve --model /shared/model --devices cpu --threads 1 --port 8081
"""
FILES = {
    "systemd/system/own-server.service": OWN_SERVER,
    "passwd": "root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n",
    "group": "root:x:0:\nuser:x:1000:\n",
    "os-release": "ID=test\n",
    "machine-id": "0123456789abcdef0123456789abcdef\n",
    # There is no journal.
    "systemd/system/service.d/log.conf": "[Service]\nStandardOutput=append:/shared/log\n",
} | {
    f"systemd/system/{name}.target": "[Unit]\nDefaultDependencies=no\n"
    for name in ("basic", "multi-user", "network-online", "shutdown", "sockets", "sysinit")
}


def install(directory):
    command = ["meson", "install", "--no-rebuild", "-C", program(""), "--destdir", directory]
    subprocess.run(command, check=True, capture_output=True)


def obstacle():
    """Why no such system can run here, or None."""
    if not Path("/lib/systemd/systemd").exists():
        return "systemd is not installed"
    if os.geteuid() != 0:
        return "systemd needs root, to run units as another user"
    command = ["unshare", "--mount", "--cgroup", "--net", "--pid", "--fork", "sh", "-c", PROBE]
    done = subprocess.run(command, capture_output=True, text=True)
    return f"namespaces or cgroups are not allowed: {done.stderr}" if done.returncode else None


def enter_network(descriptor):
    """For this thread, and those that it starts."""
    assert ctypes.CDLL(None).setns(descriptor, 0) == 0


def systemd_under(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        if Path(f"/proc/{pid}/comm").read_text() == "systemd\n":
            return pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            return systemd_under(int(child))
    return None


class System(Gateway):
    """Its units share its log, so it answers as its gateway does. While it runs, the calling thread
    is in its network."""

    def __init__(self, directory, installed=True):
        self.shared = directory / "shared"
        self.shared.mkdir()
        (directory / "usr/local").mkdir(parents=True)
        if installed:
            install(directory)
        for name, text in FILES.items():
            (directory / "etc" / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / "etc" / name).write_text(text)
        shutil.copy("/etc/ld.so.cache", directory / "etc")
        self.undo = ExitStack()
        super().__init__([Path(__file__).with_name("boot_systemd"), directory], self.shared / "log")

    def boot(self):
        def find_systemd():
            assert self.process.poll() is None, self.log()
            return systemd_under(self.process.pid)

        self.pid = wait_for(find_systemd, "systemd")
        self.undo.callback(self.process.wait, PATIENCE_S)
        self.undo.callback(os.kill, self.pid, signal.SIGKILL)
        outside, inside = (
            self.undo.enter_context(open(f"/proc/{pid}/ns/net")).fileno()  # noqa: SIM115
            for pid in ("self", self.pid)
        )
        enter_network(inside)
        self.undo.callback(enter_network, outside)
        wait_for(lambda: self.run("systemctl", "is-system-running", check=False), "its socket")

    def stop(self):
        self.undo.close()

    def path(self, name):
        return Path(f"/proc/{self.pid}/root{name}")

    def run(self, *command, check=True):
        """Returns what it printed."""
        entering = ["nsenter", "--target", str(self.pid), "--mount", "--pid"]
        done = subprocess.run(
            [*entering, *command], capture_output=True, text=True, timeout=PATIENCE_S
        )
        assert done.returncode == 0 or not check, done.stderr + self.log()
        return done.stdout.strip()

    def systemctl(self, *arguments, check=True):
        return self.run("systemctl", *arguments, check=check)

    def chat_as_a_user(self):
        """Returns the reply of a `dogear serve` that an ordinary user runs, at home."""
        log = self.shared / "own-log"

        def ask():
            fields = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
            with suppress(httpx.ConnectError):
                url = "http://127.0.0.1:8081/v1/chat/completions"
                return httpx.post(url, json=fields, timeout=PATIENCE_S, trust_env=False).json()
            assert self.show("own-server", "ActiveState") == "active", log.read_text()
            return None

        self.run("install", "-d", "-o", "user", "/home/user")
        self.systemctl("start", "own-server")
        reply = wait_for(ask, "the user's server")
        self.systemctl("stop", "own-server")
        assert self.show("own-server", "Result") == "success", log.read_text()
        return reply

    def show(self, unit, name):
        return self.systemctl("show", "--value", "--property", name, unit)
