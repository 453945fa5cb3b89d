"""The page in headless Chromium, on a real server whose model answers in HTML."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.commands import invoke
from tests.support.processes import CHAT, jsonl, line, serve, until
from tests.support.tiny_models import write_speaker

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")]

FILE_NAME = "<img src=x onerror=alert(1)>.jsonl"
ANSWER = "<script>alert(2)</script><b>bold</b>"
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}<speak>"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    with serve(write_speaker(folder / "speaker.gguf", [["<speak>", ANSWER]], TEMPLATE), folder / "data") as server:
        key = invoke("keys", "create", "--tenant", "research", "--data-dir", folder / "data").stdout.strip()
        server.openai.api_key = key
        yield server, key


@pytest.fixture
def page(served):
    """A page that fails the test if it opens a dialog, throws, or asks any other host."""
    address = str(served[0].http.base_url)
    faults = []

    def keep_to_the_server(route):
        if route.request.url.startswith(address):
            route.continue_()
        else:
            faults.append(route.request.url)
            route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(base_url=address)
        page.route("**/*", keep_to_the_server)
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        page.on("pageerror", faults.append)
        yield page
    assert faults == []


def assert_figures_are_the_apis(page, batch):
    usage, counts = batch.usage, batch.request_counts
    cached = usage.input_tokens_details.cached_tokens
    figures = {
        "status": batch.status.replace("_", " "),
        "completed": f"{counts.completed:,}",
        "failed": f"{counts.failed:,}",
        "total": f"{counts.total:,}",
        "cached": f"{cached:,}",
        "prefilled": f"{usage.input_tokens - cached:,}",
        "generated": f"{usage.output_tokens:,}",
        "share-cached": f"{cached / usage.input_tokens:.1%}",
    }
    for name, figure in figures.items():
        expect(page.locator(f"[data-figure={name}]").first).to_have_text(figure)


def test_a_tenant_follows_a_running_batch_to_its_end_and_html_shows_as_text(served, page):
    server, key = served
    page.goto("/")
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_text("No batches yet")).to_be_visible()

    quick = [line(str(at), f"{'A rubric. ' * 40}<i>{at}</i>", ignore_eos=False) for at in range(20)]
    lines = [*quick, line("bad", temperature=9), line("slow", max_tokens=30_000)]
    file = server.openai.files.create(file=(FILE_NAME, jsonl(lines)), purpose="batch")
    batch = server.openai.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    until(lambda: server.batch(batch).request_counts.completed == len(quick))
    server.worker().suspend()
    try:
        assert_figures_are_the_apis(page, server.batch(batch))  # The page was not loaded again.
        expect(page.get_by_text("ends in about")).to_be_visible()
        page.get_by_role("link", name=FILE_NAME).click()
        expect(page.locator("h1")).to_have_text(FILE_NAME)
        assert_figures_are_the_apis(page, server.batch(batch))
        expect(page.locator(".answer").first).to_have_text(ANSWER)
        expect(page.locator(".prompt").first).to_contain_text("<i>0</i>")
        assert page.locator("main img, main script, main b, main i").count() == 0
        server.openai.batches.cancel(batch.id)
    finally:
        server.worker().resume()

    ended = server.finish(batch)
    assert_figures_are_the_apis(page, ended)
    with page.expect_download() as download:
        page.get_by_role("link", name="Results").click()
    assert download.value.suggested_filename == f"{batch.id}_output.jsonl"
    assert download.value.path().read_bytes() == server.openai.files.content(ended.output_file_id).content

    page.set_viewport_size({"width": 320, "height": 640})
    for path in (f"/batches/{batch.id}", "/"):
        page.goto(path)
        assert page.locator("html").evaluate("html => html.scrollWidth") == 320
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")
    page.route("**/", lambda route: route.abort())
    expect(page.get_by_text("out of date")).to_be_visible()


def test_a_text_of_many_short_lines_does_not_push_the_rest_off_the_page(served, page):
    server, _ = served
    key = invoke("keys", "create", "--tenant", "poets", "--data-dir", server.log.with_suffix("")).stdout.strip()
    own = replace(server, openai=server.openai.with_options(api_key=key))
    batch = own.finish(own.submit([line("tall", "a\n" * 200)]))
    page.set_extra_http_headers({"authorization": f"Bearer {key}"})
    page.goto(f"/batches/{batch.id}")
    assert page.locator(".result").bounding_box()["height"] < 500


def test_the_page_of_the_api_needs_no_other_host(page):
    page.goto("/docs")
    expect(page.get_by_text("/v1/batches/{batch_id}/results")).to_be_visible()
