"""A real Redis on loopback."""

import os
import socket
import subprocess

from support.programs import wait_until


class Redis:
    PASSWORD = "p@ss/w:rd"

    def __init__(self, directory):
        self.directory = directory
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"redis://:p%40ss%2Fw:rd@127.0.0.1:{self.port}/3"
        self.start()

    def start(self):
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", self.PASSWORD]
        self.process = subprocess.Popen(
            ["redis-server", *flags, "--save", ""], cwd=self.directory, stdout=subprocess.DEVNULL
        )
        wait_until(lambda: self("PING") == "PONG", "Redis answers")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _ask(self, *words, given=b""):
        client = ["redis-cli", "-h", "127.0.0.1", "-p", str(self.port), "-n", "3", *words]
        login = os.environ | {"REDISCLI_AUTH": self.PASSWORD}
        return subprocess.run(client, env=login, input=given, capture_output=True).stdout

    def __call__(self, *command):
        return self._ask(*command).decode().strip()

    def get(self, name):
        return self._ask("GET", name).removesuffix(b"\n")

    def set(self, name, value):
        self._ask("-x", "SET", name, given=value)

    def keys(self, kind):
        return sorted(self("KEYS", f"gcd:{kind}:*").split())


def key_file(path, text, mode=0o600):
    path.write_text(text)
    path.chmod(mode)
    return path
