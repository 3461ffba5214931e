"""The page at /docs, in headless Chromium."""

import pytest

from helpers.browser import launch_browser
from helpers.faults import SCENE_PNG
from helpers.stub_server import run_stub_server

expect = pytest.importorskip("playwright.sync_api", reason="needs `pip install playwright`").expect

API_KEY = "sésame"


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


def test_docs_page_segments_an_image_without_other_hosts(browser):
    with run_stub_server(api_key=API_KEY) as server, browser.new_context() as context:
        page = context.new_page()
        urls = []
        messages = []
        page.on("request", lambda request: urls.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.goto(f"{server.base_url}/docs")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("That key is wrong")
        page.get_by_label("API key").fill(API_KEY)
        page.keyboard.press("Enter")
        page.get_by_text("/v1/segment", exact=True).click()
        page.locator("input[type=file]").set_input_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": SCENE_PNG}
        )
        with page.expect_response("**/v1/segment?*") as response:
            page.get_by_role("button", name="Execute").click()
        assert response.value.status == 200
        expect(page.locator(".live-responses-table img")).to_have_js_property("naturalWidth", 160)
    assert [url for url in urls if not url.removeprefix("blob:").startswith(f"{server.base_url}/")] == []
    assert [message for message in messages if "Content Security Policy" in message] == []
