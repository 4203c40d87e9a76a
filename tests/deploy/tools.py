"""Running the programs that deploy/install-tools.sh installs."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from harness import Server

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
KEY = "key-for-tests"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


def locate(program):
    path = shutil.which(program)
    assert path, f"{program} is not on PATH: run deploy/install-tools.sh DIR and add DIR/bin"
    return path


def run(program, *arguments, env=None, status=0):
    """What a command prints: its output if it should succeed, and else its complaint."""
    command = [locate(program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


@contextlib.contextmanager
def background(program, *arguments, env=None, port=0):
    """A program that listens on `port`, with the harness's log and HTTP client."""
    command = [locate(program), *map(str, arguments)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {})) as process,
    ):
        server = Server(process, Path(log.name))
        server.url, server.port = f"http://127.0.0.1:{port}", port
        try:
            yield server
        finally:
            process.kill()
            print(server.log())  # pytest shows it if the test failed


def get(server, path):
    """The body at `path`, or None until a server that is starting answers with 200."""
    assert server.process.poll() is None, server.log()
    with contextlib.suppress(ConnectionError):
        reply = server.request("GET", path, headers=AUTHORIZED)
        return reply.body if reply.status == 200 else None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def documented(heading):
    """The first block of commands under a heading of the manual."""
    page = (ROOT / "docs/deployment.md").read_text()
    return re.search(rf"^#+ {heading}\n.*?^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]


def compose(*arguments, status=0, **env):
    unset = {name: "" for name in os.environ if name.startswith("KERNELSERVE_")}
    env = unset | {"KERNELSERVE_API_KEY": KEY} | env
    return run("docker-compose", "-f", DEPLOY / "compose.yaml", *arguments, env=env, status=status)


def compose_services(profile="*", **env):
    return json.loads(compose("--profile", profile, "config", "--format=json", **env))["services"]
