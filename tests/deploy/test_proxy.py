"""Routing and failures, with the real proxy in front of real replicas."""

import contextlib
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from api.support import head, receive, send
from deploy.tools import AUTHORIZED, DEPLOY, KEY, ROOT, background, free_port, get, run
from harness import wait_until
from kernelserve_client import Client, Program, Unavailable, VariableRolledBack
from served_models import IDS, encoded, encoder

pytestmark = pytest.mark.deploy

ONES = np.ones(4, np.float32)


def tensors_on_each(cluster, role):
    """The names of what each replica holds, asked of it directly."""
    found = []
    for address in cluster.addresses(role):
        with Client(f"http://{address}:{cluster.port}", api_key=KEY) as replica:
            found.append({tensor["name"] for tensor in replica.tensors()})
    return found


def run_script(cluster, *arguments):
    env = {"KERNELSERVE_URL": cluster.proxy.url, "KERNELSERVE_API_KEY": KEY}
    return run(sys.executable, *arguments, env=env)


@contextlib.contextmanager
def load(step, callers=4):
    """Call `step` over and over from several threads, before, during and after the block."""
    done, finished = threading.Event(), []

    def repeat(seed):
        random = np.random.default_rng(seed)
        while not done.is_set():
            step(random)
            finished.append(seed)

    def wait_for_calls():
        goal = len(finished) + 50
        wait_until(lambda: len(finished) >= goal or any(f.done() for f in futures), "calls")

    with ThreadPoolExecutor(callers) as pool:
        futures = [pool.submit(repeat, seed) for seed in range(callers)]
        try:
            wait_for_calls()
            yield finished
            wait_for_calls()
        finally:
            done.set()
    for future in futures:
        future.result()


def checked_products(ks):
    """A step for `load`. Small integers make every product exact."""
    weights = np.random.default_rng(0).integers(-4, 5, (256, 256)).astype("float32")
    constant = ks.put(weights)

    def step(random):
        # 512 rows are more than the proxy can hold, so only the SDK can send them again.
        x = random.integers(-4, 5, (random.choice([1, 512]), 256)).astype("float32")
        np.testing.assert_array_equal(ks.matmul(x, constant).out, x @ weights)

    return step


def test_the_key_is_needed_through_the_proxy(cluster):
    assert cluster.proxy.request("GET", "/v1/info").status == 401
    assert cluster.proxy.request("GET", "/v1/info", headers=AUTHORIZED).status == 200


def test_calls_spread_and_a_constant_follows_them(cluster, ks):
    constant = ks.put(np.arange(4, dtype="float32"))
    held = [constant.name in names for names in tensors_on_each(cluster, "stateless")]
    assert sorted(held) == [False, True]

    for n in range(20):
        assert ks.add(ONES * n, constant).out.tolist() == [n, n + 1, n + 2, n + 3]
    assert all(constant.name in names for names in tensors_on_each(cluster, "stateless"))
    assert constant.name not in tensors_on_each(cluster, "variables")[0]


def test_an_uploaded_model_follows_the_calls(cluster, ks):
    model, p = ks.load(encoder(width=256).SerializeToString()), Program()
    total = ks.variable("pooled", np.zeros((2, 3, 256), np.float32))
    p.axpy(p.run_model(model, {"ids": IDS}), total, in_place=True)
    for _ in range(6):
        hidden = ks.run_model(model, {"ids": IDS}).hidden
        np.testing.assert_array_equal(hidden, encoded(width=256))
        ks.run(p)
    np.testing.assert_array_equal(total.read(), 6 * hidden)
    for address in cluster.addresses("stateless"):
        with Client(f"http://{address}:{cluster.port}", api_key=KEY) as replica:
            np.testing.assert_array_equal(
                replica.run_model(model.name, {"ids": IDS}).hidden, hidden
            )


def test_variables_live_on_one_replica_and_can_be_used_with_constants(cluster, ks):
    variable = ks.variable("routed", ONES)
    ks.axpy(ks.put(ONES * 2), variable, in_place=True)

    assert variable.read().tolist() == [3] * 4
    assert "routed" in tensors_on_each(cluster, "variables")[0]
    assert not any("routed" in names for names in tensors_on_each(cluster, "stateless"))


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("PUT", "/v1/tensors/unmarked", ONES),
        ("GET", "/v1/tensors/unmarked", None),
        ("POST", "/v1/ops/relu", {"inputs": {"x": {"ref": "unmarked"}}}),
        ("POST", "/v1/checkpoint", None),
    ],
)
def test_an_unmarked_use_of_a_variable_is_told_the_header(cluster, ks, method, path, body):
    ks.variable("unmarked", ONES)
    reply = cluster.proxy.request(method, path, body, AUTHORIZED)
    assert reply.status == 409
    assert "Kernelserve-State" in reply.body["error"]["message"]

    marked = AUTHORIZED | {"Kernelserve-State": "1"}
    assert cluster.proxy.request(method, path, body, marked).status == 200


def test_a_body_that_the_proxy_cannot_read_gets_a_string_error(cluster):
    start = head("/v2/models/relu/infer", "Transfer-Encoding: chunked", "Expect: 100-continue")
    with send(cluster.proxy, start) as connection:
        assert b"100 Continue" in connection.recv(100)
        connection.sendall(b"not a chunk\r\n")
        reply = receive(connection)
    assert (reply.status, type(reply.body["error"])) == (400, str)


@pytest.mark.parametrize("path", ["/v1/info", "/v2"])
def test_a_lost_replica_is_reported_in_the_form_of_the_route(path):
    class Dying(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/readyz":
                self.send_response(200)
                self.end_headers()

    port = free_port()
    with ThreadingHTTPServer(("127.0.0.1", 0), Dying) as replica, contextlib.ExitStack() as stack:
        threading.Thread(target=replica.serve_forever).start()
        stack.callback(replica.shutdown)
        address = f"127.0.0.1:{replica.server_port}"
        env = {
            "LISTEN": f"127.0.0.1:{port}",
            "ADMIN_LISTEN": f"127.0.0.1:{free_port()}",
            "NAMESERVER": address,  # never asked, since no replica has a name
            "STATELESS": address,
            "VARIABLES": address,
            "MAX_REPLICAS": "1",
        }
        command = ("haproxy", "-db", "-f", DEPLOY / "proxy/haproxy.cfg")
        proxy = stack.enter_context(background(*command, env=env, port=port))
        wait_until(lambda: get(proxy, "/readyz") is not None, "the proxy")
        reply = proxy.request("GET", path, headers={"Kernelserve-State": "1"})
    message = "The replica stopped before it answered."
    native = {"code": "replica_lost", "message": message}
    assert reply.status == 502
    assert reply.body["error"] == (f"replica_lost: {message}" if path == "/v2" else native)


def test_the_job_runs(cluster):
    assert "matches" in run_script(cluster, DEPLOY / "job.py")


def test_two_processes_train_word2vec(cluster):
    output = run_script(cluster, ROOT / "examples/word2vec.py", "--url", cluster.proxy.url)
    assert "ok: the float32 table took each of" in output
    assert "ok: bfloat16 ends within 5% of float32" in output


def test_no_call_fails_when_a_stateless_replica_is_killed_and_replaced(cluster, ks):
    with load(checked_products(ks)):
        cluster.stop(cluster.addresses("stateless")[0])
        cluster.add("stateless")
    assert all(tensors_on_each(cluster, "stateless")), "the new replica got no call"


def test_a_caller_with_no_retries_does_not_notice_a_replica_draining(cluster):
    def step(random):
        x = random.random(4, "float32")
        reply = cluster.proxy.request("POST", "/v1/ops/relu", {"inputs": {"x": x}}, AUTHORIZED)
        assert reply.status == 200, reply.body
        assert reply.body["outputs"]["out"].tolist() == x.tolist()

    with load(step):
        cluster.stop(cluster.addresses("stateless")[0], signal.SIGTERM)
    cluster.add("stateless")


def test_with_no_stateless_replica_the_proxy_says_so(cluster, ks):
    variable = ks.variable("alone", ONES)
    for address in cluster.addresses("stateless"):
        cluster.stop(address)

    reply = cluster.proxy.request("GET", "/v1/info", headers=AUTHORIZED)
    assert (reply.status, reply.body["error"]["code"]) == (503, "no_replica")
    reply = cluster.proxy.request("GET", "/v2/models/relu", headers=AUTHORIZED)
    assert reply.body == {"error": "no_replica: No stateless replica is ready."}
    assert variable.read().tolist() == [1] * 4

    cluster.add("stateless")
    cluster.add("stateless")
    assert ks.add(ONES, ONES).out.tolist() == [2] * 4


def test_killed_variables_fail_clearly_then_come_back_at_their_checkpoint(cluster, ks):
    cluster.stop(*cluster.addresses("variables"), signal.SIGTERM)
    address = cluster.add("variables", "--checkpoint-interval", 0)
    variable = ks.variable("killed", ONES)
    ks.axpy(ONES, variable, in_place=True)
    ks.checkpoint()
    ks.axpy(ONES, variable, in_place=True)

    cluster.stop(address)
    with (
        Client(cluster.proxy.url, api_key=KEY, retry_for=0) as impatient,
        pytest.raises(Unavailable, match="replica that holds the variables is down"),
    ):
        impatient.variable("killed", ONES)
    reply = cluster.proxy.request("GET", "/v2", headers=AUTHORIZED | {"Kernelserve-State": "1"})
    assert reply.body["error"].startswith("variables_unavailable: ")
    assert not any("killed" in names for names in tensors_on_each(cluster, "stateless"))
    assert ks.add(ONES, ONES).out.tolist() == [2] * 4

    cluster.add("variables")
    with pytest.raises(VariableRolledBack):
        ks.axpy(ONES, variable, in_place=True)
    variable.reattach()
    assert variable.read().tolist() == [2] * 4


def test_a_clean_restart_under_load_applies_every_update_once(cluster, ks):
    counter = ks.variable("counter", ONES * 0)
    with load(lambda _: ks.axpy(ONES, counter, in_place=True)) as finished:
        cluster.stop(*cluster.addresses("variables"), signal.SIGTERM)
        cluster.add("variables")
    assert counter.read().tolist() == [len(finished)] * 4
