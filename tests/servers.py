"""The real `demur serve` in a process of its own, on loopback."""

import os
import re
import socket
import subprocess
import sys
import threading
import time

import httpx
from helpers import ORDER_SEED

_SEEDED_DEMUR = f"import random, runpy; random.seed({ORDER_SEED}); runpy.run_module('demur', run_name='__main__')"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it did not happen in time"
        time.sleep(0.05)
    return found


class Server:
    """It keeps its ports when it is started again."""

    def __init__(self, model, *options, data=None, port=None):
        self.model, self.options, self.port, self.log = model, options, port or 0, []
        self._environment = os.environ | ({"XDG_DATA_HOME": str(data)} if data else {})
        self.start()

    def start(self):
        command = [sys.executable, "-c", _SEEDED_DEMUR, "serve", self.model, "--port", self.port, *self.options]
        self.process = subprocess.Popen(
            list(map(str, command)), stderr=subprocess.PIPE, text=True, env=self._environment
        )
        for line in self.process.stderr:
            self.log.append(line)
            if found := re.search(r"(https?://127.0.0.1:(\d+))(/\?token=(\w+))?", line):
                self.printed, self.address, self.port = found[0], found[1], int(found[2])
                token = {"Authorization": f"Bearer {found[4]}"}
                self.client = httpx.Client(base_url=f"{self.address}/page", headers=token, timeout=60, trust_env=False)
                return threading.Thread(target=self.log.extend, args=[self.process.stderr], daemon=True).start()
        raise AssertionError("".join(self.log))

    def get(self, path, **query):
        return self.client.get(path, params=query).raise_for_status().json()

    def wait_for_triage(self):
        """A case is drawn again when its answer comes, which can take a button from under a test's click."""
        wait_until(lambda: (counts := self.get("state")["counts"])["triaged"] + counts["failed"] == counts["entries"])

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
