"""Routing and failures, with the real proxy in front of real replicas."""

import contextlib
import itertools
import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgpack
import numpy as np
import openai
import pytest

import decoders
import text_models
from api.support import head, receive, send
from deploy.cluster import Cluster
from deploy.tools import AUTHORIZED, DEPLOY, KEY, ROOT, background, free_port, get, run
from harness import wait_until
from kernelserve_client import Client, NotFound, Program, Unavailable, VariableRolledBack
from served_models import IDS, encoded, encoder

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


class Dying(BaseHTTPRequestHandler):
    """A replica that is ready, and drops every call."""

    def do_GET(self):
        if self.path == "/readyz":
            self.send_response(200)
            self.end_headers()


@contextlib.contextmanager
def proxy_before(handler):
    port = free_port()
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as replica, contextlib.ExitStack() as stack:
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
        yield proxy


@pytest.mark.parametrize("path", ["/v1/info", "/v2"])
def test_a_lost_replica_is_reported_in_the_form_of_the_route(path):
    with proxy_before(Dying) as proxy:
        reply = proxy.request("GET", path, headers={"Kernelserve-State": "1"})
    message = "The replica stopped before it answered."
    native = {"code": "replica_lost", "message": message}
    assert reply.status == 502
    assert reply.body["error"] == (f"replica_lost: {message}" if path == "/v2" else native)


def running_total(ks):
    p = Program()
    total = p.input("total", "float32", [4]) + p.input("x", "float32", [4])
    p.output(next_total=total, out=total * 1)
    return ks.load(p, state={"total": "next_total"})


def state_on_each(cluster, counter):
    return {
        address: json.loads(cluster.get(address, "/v1/info"))["state"][counter]
        for address in cluster.addresses("stateless")
    }


def test_a_sequence_keeps_its_replica_while_replicas_are_added_and_is_lost_with_it(cluster, ks):
    model = running_total(ks)

    def step(sequence):
        assert sequence.run({"x": ONES}).out.tolist() == [sequence.steps] * 4

    with contextlib.ExitStack() as stack:
        sequences = [stack.enter_context(ks.sequence(model)) for _ in range(12)]
        for each in sequences:
            step(each)
        before = state_on_each(cluster, "sequences")
        assert all(before.values()) and sum(before.values()) == 12

        added = cluster.add("stateless")
        for each in sequences * 3:
            step(each)
        assert state_on_each(cluster, "sequences") == before | {added: 0}

        cluster.stop(killed := next(iter(before)))
        lost = []
        for each in sequences:
            try:
                step(each)
            except NotFound as error:
                lost.append(error.code)
        assert lost == ["sequence_not_found"] * before[killed]
    assert not any(state_on_each(cluster, "sequences").values())


def test_the_proxy_repeats_a_dropped_call_but_never_a_step():
    seen = []

    class Counting(Dying):
        def do_POST(self):
            seen.append(self.path)
            self.rfile.read(int(self.headers["Content-Length"]))

    with proxy_before(Counting) as proxy:
        proxy.request("POST", "/call", {})
        reply = proxy.request("POST", "/step", {}, {"Kernelserve-Sequence": "7"})
    assert reply.body["error"]["code"] == "replica_lost"
    assert seen.count("/call") > 1 and seen.count("/step") == 1


def test_each_token_of_a_stream_passes_before_the_next_exists():
    """So many that the test cannot end in time if the kernel holds each to fill a packet."""
    wanted, was_read = list(range(2000)), threading.Semaphore(0)

    class Streaming(Dying):
        def do_POST(self):
            self.protocol_version = "HTTP/1.1"  # which has chunks
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", "application/msgpack")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for message in *({"tokens": [each]} for each in wanted), {"finish_reason": "stop"}:
                chunk = msgpack.packb(message)
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
                if "tokens" in message and not was_read.acquire(timeout=30):
                    return
            self.wfile.write(b"0\r\n\r\n")

    tokens = []
    with proxy_before(Streaming) as proxy, Client(proxy.url, timeout=10) as ks:
        for token in ks.stream("decoder", {"input_ids": [1]}):
            tokens.append(token)
            was_read.release()
    assert tokens == wanted


def test_a_stream_has_the_right_tokens_and_stops_when_its_caller_leaves(cluster, ks, tmp_path):
    model, inputs = ks.load(decoders.llama(tmp_path) / "model.onnx"), {"input_ids": [3, 4, 5]}
    wanted = ks.generate(model, inputs, max_new_tokens=20).tokens.tolist()
    before = sum(state_on_each(cluster, "generated_tokens").values())
    with contextlib.closing(ks.stream(model, inputs, max_new_tokens=50_000)) as stream:
        assert list(itertools.islice(stream, 20)) == wanted
    wait_until(lambda: not any(state_on_each(cluster, "generations").values()), "it to stop")
    assert sum(state_on_each(cluster, "generated_tokens").values()) - before < 50_000


def test_openais_client_embeds_and_streams_a_chat(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start()
        text_models.pooled(tmp_path / "text/encoder")
        text_models.chatting(tmp_path / "text/decoder")
        cluster.add("stateless", "--models", tmp_path / "text")
        with openai.OpenAI(base_url=f"{cluster.proxy.url}/v1", api_key=KEY) as client:
            (found,) = client.embeddings.create(model="encoder", input="cat").data
            messages = [{"role": "user", "content": "hello"}]
            chat = {"model": "decoder", "messages": messages, "temperature": 0, "max_tokens": 40}
            whole = client.chat.completions.create(**chat).choices[0].message.content
            chunks = list(client.chat.completions.create(**chat, stream=True))
    wanted = text_models.hidden([2, 5, 3]).mean(0)
    np.testing.assert_allclose(found.embedding, wanted / np.linalg.norm(wanted), atol=1e-5)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == whole != ""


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
