"""Boots the machine from guest.sh. It has no network device: commands go over a serial port."""

import base64
import contextlib
import json
import socket
import time

from deploy.tools import background
from harness import wait_until

# QEMU 7.2 can corrupt the flags after cmpxchg16b, so the kernel must do without it.
KERNEL_OPTIONS = (
    "root=/dev/vda rw console=ttyS0 loglevel=3 panic=-1 mitigations=off no_timer_check"
    " clearcpuid=cx16"
)


class Guest:
    def __init__(self, channel):
        self._channel = channel

    def _ask(self, command, **arguments):
        print(json.dumps({"execute": command, "arguments": arguments}), file=self._channel)
        self._channel.flush()
        reply = json.loads(self._channel.readline())
        assert "return" in reply, reply
        return reply["return"]

    def run(self, script, fails=False):
        """All that a bash script prints."""
        words = ["-euo", "pipefail", "-c", f"exec 2>&1; export HOME=/root; cd; {script}"]
        started = self._ask("guest-exec", path="/bin/bash", arg=words, **{"capture-output": True})
        while not (state := self._ask("guest-exec-status", **started))["exited"]:
            time.sleep(0.5)
        output = base64.b64decode(state.get("out-data", "")).decode()
        assert (state.get("exitcode") != 0) == fails, f"{script}\n{output}"
        return output

    def write(self, path, content):
        self.run(f"base64 -d <<<{base64.b64encode(content).decode()} >{path}")


@contextlib.contextmanager
def boot(machine, scratch, *archives):
    """The archives are its drives /dev/vdb, /dev/vdc and so on. Nothing that it writes is kept."""
    agent = scratch / "agent"
    flags = [
        *("-accel", "tcg", "-cpu", "max,la57=off", "-smp", 2, "-m", "4G"),
        *("-snapshot", "-no-reboot"),
        # Its clock counts instructions, so that a busy host makes nothing in it time out.
        *("-icount", "shift=0"),
        *("-nodefaults", "-nic", "none", "-display", "none", "-serial", "file:/dev/stdout"),
        *("-kernel", machine / "kernel", "-initrd", machine / "initrd", "-append", KERNEL_OPTIONS),
        *("-chardev", f"socket,id=agent,path={agent},server=on,wait=off"),
        *("-device", "virtio-serial"),
        *("-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"),
    ]
    for drive in machine / "disk", *archives:
        flags += ["-drive", f"file={drive},format=raw,if=virtio"]
    with background("qemu-system-x86_64", *flags), socket.socket(socket.AF_UNIX) as connection:
        wait_until(lambda: connection.connect_ex(str(agent)) == 0, "QEMU to start")
        guest = Guest(connection.makefile("rw"))
        guest.run("systemctl start docker")
        yield guest
