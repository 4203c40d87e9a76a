"""The Compose deployment on loopback: HAProxy with the shipped configuration, and real replicas.

As in Docker, every replica has an address of its own and the proxy finds them through DNS. That
DNS server is ours, knows only these addresses and forwards nothing.
"""

import contextlib
import copy
import http.client
import itertools
import re
import signal

from deploy.tools import AUTHORIZED, DEPLOY, background, compose_services, free_port, get
from harness import serve, wait_until


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.port = free_port()
        self.replicas = {}  # by address
        self._folder = folder
        self._services = compose_services()
        self._addresses = (f"127.0.0.{n}" for n in itertools.count(10))
        self._roles = {}  # by address
        self._hosts = folder / "hosts"

    def start(self, **proxy_env):
        """In the proxy's variables, {0} stands for its port and {1} for its admin port."""
        self._hosts.touch()
        dns_port, port, admin_port = free_port(), free_port(), free_port()
        dns_flags = (
            "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/#/"
            f" --bind-interfaces --listen-address=127.0.0.1 --port={dns_port}"
        ).split()
        self._dns = self.enter_context(
            background("dnsmasq", *dns_flags, f"--addn-hosts={self._hosts}")
        )
        self._dns.wait_for_log("read .*hosts")

        env = {
            "LISTEN": f"127.0.0.1:{port}",
            "ADMIN_LISTEN": f"127.0.0.1:{admin_port}",
            "NAMESERVER": f"127.0.0.1:{dns_port}",
            "STATELESS": f"stateless:{self.port}",
            "VARIABLES": f"variables:{self.port}",
        } | {name: value.format(port, admin_port) for name, value in proxy_env.items()}
        self.proxy = self.enter_context(
            background("haproxy", "-db", "-f", DEPLOY / "proxy/haproxy.cfg", env=env, port=port)
        )
        self.admin = copy.copy(self.proxy)
        self.admin.port = admin_port

    def addresses(self, role):
        return [address for address in self.replicas if self._roles[address] == role]

    def add(self, role, *flags, address=None):
        """Start a replica as Compose would, at a new address, and wait until it is in use."""
        address = address or next(self._addresses)
        env = {
            name: str(self.volume(value)) if value.startswith("/") else value
            for name, value in self._services[role]["environment"].items()
        }
        self.replicas[address] = self.enter_context(
            serve("--host", address, "--threads", 1, *flags, env=env, port=self.port)
        )
        self._roles[address] = role
        self._publish(role)
        return address

    def stop(self, address, how=signal.SIGKILL):
        """End a replica. Its address stays in DNS for a moment, as it would in a real cluster."""
        process = self.replicas.pop(address).process
        process.send_signal(how)
        process.wait()
        self._wait_for_proxy(self._roles[address])
        self._publish(self._roles[address])

    def get(self, address, path):
        """The body at `path` of one address, not through the proxy."""
        with contextlib.closing(http.client.HTTPConnection(address, self.port)) as connection:
            connection.request("GET", path, headers=AUTHORIZED)
            return connection.getresponse().read()

    def volume(self, mount_point):
        folder = self._folder / mount_point.lstrip("/")
        folder.mkdir(exist_ok=True)
        return folder

    def _publish(self, role):
        self._hosts.write_text("".join(f"{each} {self._roles[each]}\n" for each in self.replicas))
        self._dns.process.send_signal(signal.SIGHUP)
        self._wait_for_proxy(role)

    def _wait_for_proxy(self, role):
        def in_use():
            metrics = get(self.admin, "/metrics?scope=backend") or b""
            pattern = rf'haproxy_backend_active_servers{{proxy="{role}"}} (\d+)'
            return [int(count) for count in re.findall(pattern, metrics.decode())]

        count = len(self.addresses(role))
        wait_until(lambda: in_use() == [count], f"the proxy to use {count} {role} replicas")
