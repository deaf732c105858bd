"""Stand-ins for several machines: namespaces where those are permitted, and else plain processes."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

import psutil

from graft_launcher.cluster.addresses import free_port

CLONE_NEWNET = 0x40000000


def can_isolate(folder):
    if os.environ.get("NODE_NAMESPACES") == "0":
        return False
    trial = 'ip link add type bridge && ip link add type veth && mount -t tmpfs disk "$0" && nsenter -V'
    with contextlib.suppress(OSError):
        return (
            subprocess.run(["unshare", "-nm", "sh", "-c", trial, folder], capture_output=True).returncode == 0
        )


@contextlib.contextmanager
def machines(count, folder):
    """The block runs on machine 0's network, and so can reach its server."""
    with contextlib.ExitStack() as stack:
        yield (Namespaces if can_isolate(folder) else Processes)(count, folder, stack)


class Namespaces:
    """Each has a network of its own, joined by a switch, and a disk of its own at one and the same path."""

    master = ("10.77.0.1", 29500)

    def __init__(self, count, folder, stack):
        self._folder = folder
        self._switch, *self._holders = (self._hold(stack) for _ in range(count + 1))
        self._run(self._switch, "ip link add name switch up type bridge")
        for rank, holder in enumerate(self._holders):
            self._run(self._switch, f"ip link add name port{rank} up type veth peer name lan netns {holder}")
            self.mend(rank)
            self._run(holder, f"ip address add 10.77.0.{rank + 1}/24 dev lan")
            self._run(holder, "ip link set lan up")
            self._run(holder, "ip link set lo up")
            self._run(holder, "mount -t tmpfs disk", folder)
        stack.enter_context(_on_network_of(self._holders[0]))

    def prefix(self, rank):
        return ["nsenter", "--net", "--mount", f"-t{self._holders[rank]}"]

    def disk(self, rank):
        """As the machine itself names it."""
        return self._folder

    def disk_from_outside(self, rank):
        return Path(f"/proc/{self._holders[rank]}/root{self._folder}")

    def cut(self, rank, server):
        """Packets vanish, and neither side is told."""
        self._run(self._switch, f"ip link set port{rank} nomaster")

    def mend(self, rank, server=None):
        self._run(self._switch, f"ip link set port{rank} master switch")

    def change_address(self, rank):
        self._run(self._holders[rank], "ip -4 address flush dev lan")
        self._run(self._holders[rank], f"ip address add 10.77.0.{rank + 101}/24 dev lan")

    def _hold(self, stack):
        """The namespaces last as long as this process, which ends with its pipe."""
        command = ["unshare", "-nm", "sh", "-c", "echo; read -r _"]
        holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline()
        return holder.pid

    def _run(self, holder, command, *more):
        subprocess.run(["nsenter", "--net", "--mount", f"-t{holder}", *command.split(), *more], check=True)


class Processes:
    """On the loopback interface, with a folder each. A frozen node stands for a cut link."""

    def __init__(self, count, folder, stack):
        self.master = ("127.0.0.1", free_port("127.0.0.1"))
        self._folder = folder

    def prefix(self, rank):
        return []

    def disk(self, rank):
        return self._folder / str(rank)

    disk_from_outside = disk

    def change_address(self, rank):
        """All share one address here."""

    def cut(self, rank, server):
        for process in (psutil.Process(server.process.pid), *server.children()):
            process.suspend()

    def mend(self, rank, server):
        for process in (*server.children(), psutil.Process(server.process.pid)):
            process.resume()


@contextlib.contextmanager
def _on_network_of(pid):
    """For this thread, and those that it starts."""

    def enter(network):
        assert ctypes.CDLL(None).setns(network.fileno(), CLONE_NEWNET) == 0

    with Path("/proc/thread-self/ns/net").open() as own, Path(f"/proc/{pid}/ns/net").open() as other:
        enter(other)
        try:
            yield
        finally:
            enter(own)
