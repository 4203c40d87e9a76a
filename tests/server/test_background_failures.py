"""The log writer and a connection's timer, when something unforeseen goes wrong in them."""

import json
import subprocess
import sys

from api.support import send
from harness import serve


def test_the_log_goes_on_after_a_line_fails_and_says_so():
    script = """
import logging, os
from kernelserve.server.logs import logging_to_stderr
from kernelserve.settings import Settings

write = os.write

def write_most(descriptor, data):
    if b"unwritable" in data:
        raise MemoryError
    return write(descriptor, data)

os.write = write_most
with logging_to_stderr(Settings()):
    logging.error("%d", "unformattable")
    logging.error("unwritable")
    logging.error("last", extra={"fields": {"odd": {1}}})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    *notices, last = map(json.loads, done.stderr.splitlines())
    assert sum(notice["lines"] for notice in notices) == 2
    assert (last["message"], last["odd"]) == ("last", "{1}")


def test_a_connection_does_not_outlive_its_timer():
    script = """
from kernelserve.cli import main
from kernelserve.server.stream import Stream

def fail():
    raise MemoryError

watch = Stream._watch
Stream._watch = lambda self: fail() if self.pending else watch(self)
main()
"""
    flags = ("--keep-alive-timeout", 1, "--io-timeout", 1000)
    with (
        serve(*flags, program=[sys.executable, "-c", script]) as server,
        send(server, b"GET /") as connection,
    ):
        server.wait_for_log("timer failed")
        assert connection.recv(1) == b""
