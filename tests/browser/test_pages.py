"""The status page and /docs, in Chromium."""

import contextlib
import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

import served_models
import text_models
from deploy.tools import DEPLOY, background, free_port
from harness import PATIENCE, serve, wait_until
from kernelserve_client import Client, KernelserveError, Program

KEY = "correct-horse"
KEY_IN_ENV = {"KERNELSERVE_API_KEY": KEY}
MARKUP = "<img src=x onerror=alert(1)>\n```\n![](x)" * 4

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for version in 1, 2:
        served_models.save(
            served_models.encoder(width=256), models / f"encoder/{version}/model.onnx"
        )
    (models / "encoder/config.pbtxt").write_text("version_policy { all {} }")
    served_models.save(served_models.detector(64), models / "detector.onnx")
    text_models.chatting(models / "llama")
    text_models.pooled(models / "embedder")
    odd = Program()
    odd.output(y=-odd.input(MARKUP, "float32", [5000])[:2])
    odd.save(models / "odd")
    return models


@contextlib.contextmanager
def proxy(stateless, variables):
    """HAProxy with the shipped configuration. It is given addresses, so it looks up no name."""
    port = free_port()
    ports = {"LISTEN": port, "ADMIN_LISTEN": free_port(), "NAMESERVER": free_port()}
    ports |= {"STATELESS": stateless.port, "VARIABLES": variables.port}
    env = {name: f"127.0.0.1:{each}" for name, each in ports.items()} | {"MAX_REPLICAS": "1"}
    config = DEPLOY / "proxy/haproxy.cfg"
    with background("haproxy", "-db", "-f", config, env=env, port=port) as running:

        def is_ready():
            with contextlib.suppress(ConnectionError):
                headers = {}, {"Kernelserve-State": "1"}
                return all(
                    running.request("GET", "/readyz", None, h).status == 200 for h in headers
                )

        wait_until(is_ready, "the proxy")
        yield running


@pytest.fixture(scope="module", params=["direct", "behind the proxy"])
def server(request, models, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def replica(*flags):
            return stack.enter_context(serve("--models", models, *flags, env=KEY_IN_ENV))

        running = replica("--data-dir", tmp_path_factory.mktemp("data"))
        if request.param != "direct":
            running = stack.enter_context(proxy(replica("--no-variables"), running))
        with Client(running.url, api_key=KEY) as ks:
            running.upload = ks.load(served_models.encoder().SerializeToString()).name
            for _ in range(3):
                ks.run_model("encoder", {"ids": served_models.IDS})
        assert running.request("POST", "/v1/run", {}).status == 401
        yield running


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, server):
    """It gives the key as a password. It must ask no other server, and meet no error."""
    asked, errors = [], []
    with browser.new_context(http_credentials={"username": "", "password": KEY}) as context:
        context.set_default_timeout(PATIENCE * 1000)
        opened = context.new_page()
        opened.on("request", lambda request: asked.append(request.url))
        opened.on("console", lambda line: line.type == "error" and errors.append(line.text))
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
    assert not errors
    assert all(url.startswith((server.url, "data:")) for url in asked)


@pytest.fixture
def broken(server, models):
    (folder := models / "broken").mkdir()
    (folder / "model.json").write_text(json.dumps({"format_version": 2, MARKUP: 1}))
    with Client(server.url, api_key=KEY) as ks:
        with pytest.raises(KernelserveError):
            ks.reload()
        yield
        shutil.rmtree(folder)
        ks.reload()


@pytest.mark.parametrize("width", [1200, 380])
def test_the_status_page(page, server, broken, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(server.url)
    expect(page.locator("#models")).to_contain_text("ids: int64 [batch, seq]")
    expect(page.locator("#models")).to_contain_text(f"{MARKUP}: float32 [5000]")
    expect(page.locator("#models")).to_contain_text("encoder@1")
    expect(page.locator("#key")).to_contain_text("as the password")
    expect(page.locator("section").first).to_contain_text("broken No older revision is served")
    expect(page.locator("#uploads")).to_contain_text(server.upload)
    expect(page.locator("#refusals")).to_contain_text("unauthorized status 401 1")
    expect(page.locator("#cpu")).to_contain_text("Lanes")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    expect(page.locator("#recent h3")).to_contain_text("encoder model version 2, 3 calls")
    expect(page.locator("#recent .operators")).to_contain_text("matmul")
    bar = page.locator("#recent .bar").first
    parts = [each.bounding_box()["width"] for each in bar.locator("span").all()]
    assert len(parts) == 6 and sum(parts) == pytest.approx(bar.bounding_box()["width"], abs=1)


def run(command):
    printed = subprocess.check_output(["sh", "-c", command], env=os.environ | KEY_IN_ENV)
    reply = json.loads(printed)
    assert "error" not in reply, command
    return reply


def test_each_command_on_the_status_page_runs(page, server):
    page.goto(server.url)
    commands = page.locator("pre.command").all_inner_texts()
    assert len(commands) == 9 and all(server.url in each and run(each) for each in commands)


class Docs:
    """/docs, reached from the status page, with the key given as that page says."""

    def __init__(self, page, server):
        self.page = page
        page.goto(server.url)
        page.get_by_role("link", name="All routes").first.click()
        expect(page.locator(".information-container")).to_contain_text("press Authorize")
        page.get_by_role("button", name="Authorize").click()
        page.locator(".auth-container input").fill(KEY)
        page.locator(".auth-container .authorize").click()
        page.locator(".auth-container .btn-done").click()

    def open_sections(self, *others):
        for tag in "Managing models", "Tensors", "Server", "Open Inference Protocol", *others:
            self.page.locator(f".opblock-tag[data-tag='{tag}']").click()

    def block(self, method, path):
        path = self.page.locator(f"[data-path='{path}']")
        return self.page.locator(f".opblock-{method}").filter(has=path)

    @contextlib.contextmanager
    def opened(self, block):
        # A real click first waits for the page to stand still, which takes seconds with no GPU.
        block.locator(".opblock-summary-control").dispatch_event("click")
        # The button comes first. The description and the example come with the responses.
        block.locator(".responses-wrapper").wait_for()
        yield block
        block.locator(".opblock-summary-control").dispatch_event("click")

    def execute(self, block):
        with self.page.expect_response(lambda reply: reply.url.startswith("http")) as reply:
            block.locator("button.execute").dispatch_event("click")
        assert reply.value.status == 200, reply.value.url

    def run_example(self, block):
        with self.opened(block):
            text = block.inner_text()
            for method, path in ("post", "/v1/models"), ("put", "/v1/tensors/{name}"):
                if f"first run that of {method.upper()} {path}" in text:
                    self.run_example(self.block(method, path))
            if "too long to show" in text:
                assert block.locator("textarea").count() == 0
                run(block.locator(".opblock-description pre").inner_text())
            else:
                self.execute(block)


@pytest.mark.parametrize("server", ["behind the proxy"], indirect=True)
@pytest.mark.timeout(900)  # Swagger UI takes a second or two to open each route
def test_each_example_in_the_docs_runs(page, server):
    """Of the operators, it runs one that writes. tests/api/pages runs the others."""
    docs = Docs(page, server)
    docs.open_sections()
    expect(docs.block("post", "/v2/models/{name}/infer")).to_be_visible()
    for path in f"/v1/models/{server.upload}", "/v1/models/llama/generate", "/v1/embeddings":
        expect(docs.block("post", path)).to_be_visible()
    for block in page.locator(".opblock").all():
        docs.run_example(block)
    page.locator(".opblock-tag[data-tag='Every operator']").click()
    docs.run_example(docs.block("post", "/v1/ops/adam"))
    assert page.locator("#routes img").count() == 0


def test_a_large_input_is_sent_as_a_file(page, server, tmp_path):
    (body := tmp_path / "body.json").write_text(json.dumps({"inputs": {MARKUP: [14] * 5000}}))
    docs = Docs(page, server)
    with docs.opened(docs.block("post", "/v1/models/odd")) as block:
        block.locator("input[type=file]").set_input_files(body)
        docs.execute(block)
        expect(block.locator(".live-responses-table")).to_contain_text("-14, -14")
        assert page.locator("#routes img").count() == 0
