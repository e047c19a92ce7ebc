"""Two nodes on one machine: network namespaces that a veth pair joins, and that reach nothing else."""

import os
import secrets
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

INTERFACE = "veth0"


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True, timeout=60).stdout


class Node:
    def __init__(self, name, address):
        self.name, self.address, self.process = name, address, None

    def start(self, command, log, environment):
        with open(log, "w") as file:
            command = ["ip", "netns", "exec", self.name, *map(str, command)]
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | environment)

    def processes(self):
        """What `start` started, and its descendants: nothing else enters this namespace."""
        return [int(number) for number in ip("netns", "pids", self.name).split()]

    def lose_power(self):
        """The link goes first, so the other node never hears that the connections have closed."""
        ip("-n", self.name, "link", "set", INTERFACE, "down")
        self.kill()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        deadline = time.monotonic() + 30
        while left := self.processes():
            assert time.monotonic() < deadline, f"{left} outlive SIGKILL"
            for number in left:
                with suppress(ProcessLookupError):
                    os.kill(number, signal.SIGKILL)
            time.sleep(0.1)


@contextmanager
def two_nodes():
    """Fails where namespaces cannot be made, since the test runs only on request. Leaves nothing behind."""
    if not shutil.which("ip") or os.geteuid():
        pytest.fail("Network namespaces need root and iproute2.", pytrace=False)
    nodes = [Node(f"rs-{secrets.token_hex(4)}", f"10.0.0.{number}") for number in (1, 2)]
    with ExitStack() as cleanup:
        try:
            for node in nodes:
                ip("netns", "add", node.name)
                cleanup.callback(ip, "netns", "delete", node.name)
                assert node.processes() == []  # so `kill` can reach only what the test starts
                cleanup.callback(node.kill)
            peer = ["peer", "name", INTERFACE, "netns", nodes[1].name]
            ip("-n", nodes[0].name, "link", "add", "name", INTERFACE, "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.fail(f"This machine allows no network namespaces with veth: {error.stderr.strip()}", pytrace=False)
        for node in nodes:
            ip("-n", node.name, "address", "add", f"{node.address}/24", "dev", INTERFACE)
            for link in ("lo", INTERFACE):
                ip("-n", node.name, "link", "set", link, "up")
        yield nodes
