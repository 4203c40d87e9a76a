"""The status page and /docs, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import served_models
from harness import PATIENCE, serve
from kernelserve_client import Client, Program

KEY = "correct-horse"
MARKUP = "<img src=x onerror=alert(1)>" * 4

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    served_models.save(served_models.encoder(width=256), models / "encoder.onnx")
    odd = Program()
    odd.output(y=-odd.input(MARKUP, "float32", [2]))
    odd.save(models / "odd")
    with serve("--models", models, env={"KERNELSERVE_API_KEY": KEY}) as running:
        with Client(running.url, api_key=KEY) as ks:
            for _ in range(3):
                ks.run_model("encoder", {"ids": served_models.IDS})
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


@pytest.mark.parametrize("width", [1200, 380])
def test_the_status_page(page, server, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(server.url)
    expect(page.locator("#models")).to_contain_text("ids: int64 [batch, seq]")
    expect(page.locator("#models")).to_contain_text(f"{MARKUP}: float32 [2]")
    expect(page.locator("#cpu")).to_contain_text("Lanes")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    expect(page.locator("#recent h3")).to_contain_text("encoder model, 3 calls")
    expect(page.locator("#recent .operators")).to_contain_text("matmul")
    bar = page.locator("#recent .bar").first
    parts = [each.bounding_box()["width"] for each in bar.locator("span").all()]
    assert len(parts) == 6 and sum(parts) == pytest.approx(bar.bounding_box()["width"], abs=1)


def test_the_docs_open_on_the_models_and_their_example_runs(page, server):
    page.goto(server.url)
    page.get_by_role("link", name="All routes").click()
    paths = page.locator(".opblock-summary-path")
    expect(paths).to_have_text(
        [
            *("/v1/models/encoder", "/v1/models/odd", "/v1/models", "/v1/models"),
            *("/v1/run", "/v1/ops/{op}", "/v1/ops/{op}", "/v1/ops"),
        ]
    )
    page.get_by_role("button", name="Authorize").click()
    page.locator(".auth-container input").fill(KEY)
    page.locator(".auth-container .authorize").click()
    page.locator(".auth-container .btn-done").click()
    paths.first.click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"hidden"')

    page.get_by_role("link", name="Every operator").click()
    expect(page.locator("[data-path='/v1/ops/layer_norm']")).to_be_visible()
