"""Runs an image that docker/build.sh made, confined as deploy/compose.yaml confines it.

buildah cannot make a root read-only, so bubblewrap stands in for the container engine.
"""

import contextlib
import json
import os
import signal
from pathlib import Path

from deploy.tools import locate, run


def buildah(*arguments):
    return run("buildah", "--storage-driver=vfs", *arguments).strip()


class Image:
    def __init__(self, config, root):
        self.config, self.root = config, root
        self.user, self.group = config["User"].split(":")

    def command(self, *arguments, env=None, mounts=None, network=True):
        """The command line that runs `arguments` as process 1 of a container."""
        line = [locate("bwrap"), "--ro-bind", self.root, "/", "--proc", "/proc", "--dev", "/dev"]
        line += ["--unshare-pid", "--unshare-cgroup", "--as-pid-1"]
        line += ["--chdir", self.config["WorkingDir"] or "/", "--clearenv"]
        if not network:
            line.append("--unshare-net")
        for target, source in (mounts or {}).items():
            (self.root / target.lstrip("/")).mkdir(parents=True, exist_ok=True)
            line += ["--bind", source, target]
        variables = dict(each.split("=", 1) for each in self.config["Env"]) | (env or {})
        for name, value in variables.items():
            line += ["--setenv", name, value]
        line += ["setpriv", "--reuid", self.user, "--regid", self.group, "--clear-groups"]
        line += ["--no-new-privs", "--inh-caps=-all", "--bounding-set=-all"]
        return [*map(str, line), *map(str, arguments)]

    def run(self, *arguments, status=0, **options):
        return run(*self.command(*arguments, **options), status=status)

    def entry_point(self, **options):
        return self.command(*self.config["Entrypoint"], *self.config["Cmd"], **options)


@contextlib.contextmanager
def unpacked(name):
    container = buildah("from", "--pull-never", name)
    try:
        config = json.loads(buildah("inspect", "--type=image", name))["Docker"]["config"]
        yield Image(config, Path(buildah("mount", container)))
    finally:
        buildah("rm", container)


def stop(container, how=signal.SIGTERM):
    """Signal a running container's process 1, as `docker stop` does."""
    outer = container.process.pid
    os.kill(int(Path(f"/proc/{outer}/task/{outer}/children").read_text()), how)
