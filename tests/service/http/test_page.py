"""The page at /, in headless Chromium."""

import io
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import ExifTags, Image

from crispseg.models.inference.jobs import Result, SegmentJob
from crispseg.service.ipc.messages import ModelInfo

from helpers.browser import launch_browser
from helpers.faults import SCENE_MASK, SCENE_PIXELS, SCENE_PNG
from helpers.server import decode_mask, encode_image, make_solid_image
from helpers.stub_server import run_stub_server
from helpers.toy import COLORS

expect = pytest.importorskip("playwright.sync_api", reason="needs `pip install playwright`").expect

NON_ASCII_API_KEY = "sésame"
# Drawing the progress bar's animation in software would slow every test.
DESKTOP = {"viewport": {"width": 800, "height": 700}, "reduced_motion": "reduce"}
PHONE = {"viewport": {"width": 320, "height": 568}, "has_touch": True, "is_mobile": True, "reduced_motion": "reduce"}
SEGMENT_URL = "**/v1/segment?*"
OBJECT_COLOR = (0, 200, 90)
STUB_MODELS = [
    ModelInfo("scenes", ["background", "tree", "dog", "car"], "cpu", 5),
    ModelInfo("<i>digits</i>", ["1", "2", "3", "4"], "cpu", 2),
    ModelInfo("blind", ["background", "cat", "<b>kite</b>"], "cpu", 5),
]


def run_stub_job(job, token=None):
    """Return the scene's mask, or only the background for the model "blind", or for scribbles a left half of 1."""
    labels = np.zeros(job.size, np.uint8)
    if not isinstance(job, SegmentJob):
        labels[:, : job.size[1] // 2] = 1
    elif job.model != "blind" and job.size == SCENE_MASK.shape:
        labels = SCENE_MASK
    return Result(labels, np.full(job.size, 255, np.uint8))


@pytest.fixture(scope="module")
def stub_server():
    with run_stub_server(max_body_bytes=100_000) as client:
        client.engine.cached_models = STUB_MODELS
        client.engine.fetch_models = lambda token=None: STUB_MODELS
        client.engine.run_job = run_stub_job
        yield client


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def desktop_tab(browser):
    return browser.new_page(**DESKTOP)


@pytest.fixture(scope="module")
def phone_tab(browser):
    return browser.new_page(**PHONE)


@contextmanager
def reuse_tab(tab):
    """Yield `tab`, because a new one takes a second. Fail on an uncaught exception or a policy violation."""
    errors = []

    def record_exception(error):
        errors.append(error)

    def record_policy_violation(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    tab.on("pageerror", record_exception)
    tab.on("console", record_policy_violation)
    yield tab
    tab.remove_listener("pageerror", record_exception)
    tab.remove_listener("console", record_policy_violation)
    tab.unroute_all()
    tab.context.set_offline(False)
    assert not errors


@pytest.fixture
def page(desktop_tab):
    with reuse_tab(desktop_tab) as tab:
        yield tab


@pytest.fixture
def phone(phone_tab):
    with reuse_tab(phone_tab) as tab:
        yield tab


def open_page(page, server):
    page.goto(str(server.base_url))
    expect(page.locator("#model")).to_be_enabled()


def choose_file(page, body=SCENE_PNG, name="image.png"):
    page.set_input_files("#image-file", {"name": name, "mimeType": "application/octet-stream", "buffer": body})


def wait_for_result(page, text=""):
    expect(page.locator("#summary", has_text=text)).to_be_visible(timeout=30_000)


def open_result(page, server, *file):
    page.goto(str(server.base_url))
    choose_file(page, *file)
    wait_for_result(page)


def create_transfer(page, files):
    """Return a handle to a DataTransfer with `files`, which maps names to contents."""
    script = """files => {
        const transfer = new DataTransfer();
        for (const [name, bytes] of files) transfer.items.add(new File([new Uint8Array(bytes)], name));
        return transfer;
    }"""
    return page.evaluate_handle(script, [[name, list(body)] for name, body in files.items()])


def download_file(page, selector):
    with page.expect_download() as download:
        page.click(selector)
    return download.value


def download_pixels(page, selector):
    return np.array(Image.open(download_file(page, selector).path()))


def get_legend_names(page):
    return page.locator("#legend .name").all_text_contents()


def get_position(page, selector, x, y):
    """Return the viewport coordinates of the fractions `x` and `y` of an element's width and height."""
    box = page.locator(selector).bounding_box()
    return {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]}


def drag_mouse(page, selector, start, end):
    page.mouse.move(**get_position(page, selector, *start))
    page.mouse.down()
    page.mouse.move(**get_position(page, selector, *end), steps=2)
    page.mouse.up()


def drag_fingers(page, selector, *fingers):
    """Move each of `fingers` from its start to its end, through the browser's own gesture recognition."""
    session = page.context.new_cdp_session(page)
    paths = [np.linspace(start, end, 6) for start, end in fingers]
    steps = [[get_position(page, selector, *point) for point in points] for points in zip(*paths, strict=True)]
    session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": steps[0]})
    for points in steps[1:]:
        session.send("Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def open_drawing(page, server, body=SCENE_PNG):
    page.goto(str(server.base_url))
    page.get_by_label("Draw scribbles").check()
    choose_file(page, body)
    page.locator("#drawing").scroll_into_view_if_needed()


def select_brush(page, name):
    page.get_by_role("radio", name=name, exact=True).check()


def test_page_files_are_public_and_forbid_inline_code():
    with run_stub_server(api_key="secret") as server:
        for path in ("/", "/static/main.js", "/static/style.css"):
            response = server.get(path)
            assert response.status_code == 200
            assert "script-src 'self';" in response.headers["content-security-policy"]
        assert server.get("/static/missing.js").status_code == 401
        assert server.get("/static/missing.js", headers={"Authorization": "Bearer secret"}).status_code == 404


def test_page_shows_names_as_text_and_requests_no_other_host(page, server):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    open_result(page, server, SCENE_PNG, "<img src=x>.png")
    assert get_legend_names(page) == ["black", "<b>blue</b>\n", "red"]
    expect(page.locator("#summary")).to_have_text("<img src=x>.png, 160×120, 5 iterations")
    expect(page.locator("#legend .swatch").last).to_have_css("background-color", "rgb(128, 0, 0)")
    assert all(url.removeprefix("blob:").startswith(str(server.base_url)) for url in urls)


def test_page_divider_moves_between_unrefined_and_refined(page, server):
    pixels = np.roll(SCENE_PIXELS, (2, 2), (0, 1))  # off the network's grid
    open_result(page, server, encode_image(pixels))
    page.locator("#segment-result figure").evaluate("figure => figure.style.width = '160px'")
    overlays = [
        decode_mask(server.segment(encode_image(pixels), format="overlay", iterations=count)) for count in (0, 5)
    ]
    inner_columns = np.s_[..., 5:-5, :]  # the divider is at either end
    for key, expected_index in (("End", 0), ("Home", 1)):
        page.press("#split", key)
        # The layout may put the image between two rows of pixels.
        screenshot = np.array(Image.open(io.BytesIO(page.locator("#comparison").screenshot())).convert("RGB"), float)
        crops = np.lib.stride_tricks.sliding_window_view(screenshot, pixels.shape).reshape(-1, *pixels.shape)
        errors = [min(np.abs(crop - overlay)[inner_columns].mean() for crop in crops) for overlay in overlays]
        assert errors[expected_index] < errors[1 - expected_index] / 2
    drag_mouse(page, "#comparison", (0.5, 0.5), (0.25, 0.5))
    expect(page.locator("#split")).to_have_value("25")


def test_page_downloads_mask_by_keyboard(page, server):
    # Playwright starts to intercept choosers some time after it gets a listener, and keys don't wait for that.
    page.on("filechooser", lambda _: None)
    open_page(page, server)
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Tab")
        page.keyboard.press("Space")
    chooser.value.set_files({"name": "a.b.png", "mimeType": "image/png", "buffer": SCENE_PNG})
    wait_for_result(page)
    # The view, the model, its classes and the divider precede the iterations.
    for key in ["Tab"] * 5 + ["Home"]:
        page.keyboard.press(key)
    wait_for_result(page, "0 iterations")
    with page.expect_download() as download:
        for key in ["Tab"] * 4 + ["Enter"]:  # past three classes
            page.keyboard.press(key)
    assert download.value.suggested_filename == "a.b-mask.png"
    assert download.value.path().read_bytes() == server.segment(SCENE_PNG, iterations=0).content
    assert download.value.path().read_bytes() != server.segment(SCENE_PNG).content


def test_page_downloads_requested_mask_once_with_progress(page, server):
    downloads = []
    delayed_routes = []
    open_result(page, server)
    page.on("download", lambda download: downloads.append(download))
    page.route(SEGMENT_URL, lambda route: delayed_routes.append(route))
    page.fill("#iterations", "0")
    page.dblclick("#segment-mask")
    page.press("#segment-mask", "Enter")
    expect(page.get_by_text("Preparing the mask…")).to_be_in_viewport()
    while not any("format=json" in route.request.url for route in delayed_routes):
        page.wait_for_timeout(20)
    (mask_route,) = [route for route in delayed_routes if "format=png" in route.request.url]
    with page.expect_download():
        mask_route.continue_()
    # The second click of a double click may also come after a fast download has finished.
    page.unroute(SEGMENT_URL)
    page.dispatch_event("#segment-mask", "click", {"detail": 2})
    expect(page.locator("#progress-label")).to_be_empty()
    assert [download.path().read_bytes() for download in downloads] == [server.segment(SCENE_PNG, iterations=0).content]


def test_page_cutout_keeps_checked_classes_of_selected_model(page, stub_server):
    def assert_cutout_keeps(class_ids):
        is_opaque = download_pixels(page, "#segment-cutout")[..., 3] > 127
        assert np.mean(is_opaque == np.isin(SCENE_MASK, class_ids)) > 0.99

    open_result(page, stub_server)
    assert page.locator("#model option").all_text_contents() == [f"{model.name} (cpu)" for model in STUB_MODELS]
    assert_cutout_keeps([1, 3])
    page.get_by_role("checkbox", name="car").uncheck()
    page.fill("#iterations", "1")
    wait_for_result(page, "1 iteration")
    assert_cutout_keeps([1])

    # This model has no background, and its class names are the ids of other classes.
    page.select_option("#model", "<i>digits</i>")
    wait_for_result(page, "2 iterations")
    page.click("#model-summary")
    expect(page.locator("#model-classes li:visible")).to_have_text(["1", "2", "3", "4"])
    assert get_legend_names(page) == ["1", "4", "2"]
    expect(page.locator("#segment-cutout")).to_be_disabled()
    page.get_by_role("checkbox").nth(1).check()
    assert_cutout_keeps([3])


def test_page_lists_known_classes_if_it_finds_none(page, stub_server):
    open_result(page, stub_server)
    expect(page.locator("#no-class-message")).to_be_empty()
    page.select_option("#model", "blind")
    expect(page.get_by_text("none of the classes that it knows: cat, <b>kite</b>.")).to_be_visible()


def test_page_names_the_problem_with_a_file(page, stub_server):
    open_result(page, stub_server)
    for name, body, message in [
        ("empty.png", b"", "empty.png is empty. Choose another file."),
        ("notes.md", b"---\ntitle: Notes\n---\n", "Can't use notes.md: it is not an image"),
        ("large.png", bytes(100_001), "large.png has 100,001 bytes, and the server's limit is 100,000"),
    ]:
        choose_file(page, body, name)
        expect(page.locator("#error")).to_contain_text(message)
        expect(page.locator("#segment-result")).to_be_hidden()
        expect(page.locator("#retry")).to_be_hidden()


def test_page_distinguishes_unreadable_file_from_unreachable_server(page, stub_server, tmp_path):
    path = tmp_path / "image.png"
    path.write_bytes(SCENE_PNG)
    page.route("**/v1/models", lambda route: route.abort("connectionrefused"))
    page.goto(str(stub_server.base_url))
    page.set_input_files("#image-file", path)
    expect(page.locator("#error")).to_contain_text("The server didn't answer. Check that it is running")
    path.unlink()
    page.unroute("**/v1/models")
    page.click("#retry")
    expect(page.locator("#error")).to_contain_text("The browser can't read image.png. Check that")
    expect(page.locator("#retry")).to_be_visible()


def test_page_retries_image_and_download_after_outage(page, stub_server):
    open_page(page, stub_server)
    page.context.set_offline(True)
    choose_file(page)
    expect(page.locator("#error")).to_contain_text("The server didn't answer")
    page.context.set_offline(False)
    page.click("#retry")
    wait_for_result(page)
    page.context.set_offline(True)
    page.click("#segment-cutout")
    expect(page.locator("#error")).to_contain_text("The server didn't answer")
    page.context.set_offline(False)
    assert download_file(page, "#retry").suggested_filename == "image-cutout.png"
    expect(page.locator("#error")).to_be_empty()


def test_page_keeps_errors_in_view_and_retries_requested_iterations(phone, stub_server):
    open_result(phone, stub_server)
    phone.context.set_offline(True)
    phone.tap("#segment-mask")
    assert phone.evaluate("scrollY") > 200
    expect(phone.locator("#error")).to_contain_text("didn't answer")
    expect(phone.locator("#error-box")).to_be_in_viewport(ratio=1)
    phone.evaluate("document.getElementById('iterations').scrollIntoView({block: 'center'})")
    phone.fill("#iterations", "20")
    expect(phone.locator("#retry")).to_be_visible()
    expect(phone.locator("#error-box")).to_be_in_viewport(ratio=1)
    phone.context.set_offline(False)
    with phone.expect_request("**/v1/segment?*iterations=20*"):
        phone.tap("#retry")
    wait_for_result(phone, "20 iterations")


@pytest.mark.parametrize("method", ["button", "same file"])
def test_page_retries_stalled_upload(page, stub_server, tmp_path, method):
    path = tmp_path / "image.png"
    path.write_bytes(SCENE_PNG)
    error = {"error": "the upload stalled for 10 s: send it again"}
    page.route(SEGMENT_URL, lambda route: route.fulfill(status=408, json=error), times=1)
    page.goto(str(stub_server.base_url))
    page.set_input_files("#image-file", path)
    expect(page.locator("#error")).to_contain_text("The upload stalled")
    if method == "button":
        page.click("#retry")
    else:
        expect(page.locator("#image-file")).to_have_value("")  # a real chooser fires no event for the input's value
        page.set_input_files("#image-file", path)
    wait_for_result(page)
    expect(page.locator("#error")).to_be_empty()


def test_page_ignores_late_response(page, server):
    delayed_routes = []
    red_image = make_solid_image(COLORS["red"])
    page.goto(str(server.base_url))
    page.route(SEGMENT_URL, lambda route: delayed_routes.append(route), times=1)
    choose_file(page, red_image)
    while not delayed_routes:
        page.wait_for_timeout(20)
    choose_file(page, make_solid_image(COLORS["green"]))
    wait_for_result(page)
    delayed_routes[0].fulfill(json=server.segment(red_image, format="json").json())
    page.wait_for_timeout(300)
    assert get_legend_names(page) == ["green"]
    expect(page.locator("#error")).to_be_empty()


def test_page_works_behind_proxy_with_path_prefix(page, stub_server):
    paths = []

    def strip_prefix(route):
        paths.append(route.request.url.removeprefix(str(stub_server.base_url).rstrip("/")))
        route.continue_(url=route.request.url.replace("/prefix/", "/"))

    page.route(lambda url: url.startswith("http"), strip_prefix)
    page.route(SEGMENT_URL, lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"), times=1)
    page.goto(str(stub_server.base_url.join("/prefix/")))
    choose_file(page)
    expect(page.locator("#error")).to_contain_text("status 502")
    page.click("#retry")
    wait_for_result(page)
    assert len(paths) > 1
    assert all(path.startswith("/prefix/") for path in paths)


def test_page_asks_for_api_key_and_gives_next_step(page):
    with run_stub_server(api_key=NON_ASCII_API_KEY) as server:
        page.goto(str(server.base_url))
        expect(page.locator("#api-key")).to_be_focused()
        choose_file(page)
        page.fill("#api-key", "wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#error")).to_contain_text("refused this API key. Retype it, or ask whoever runs")
        page.keyboard.insert_text(NON_ASCII_API_KEY)  # the wrong key is focused and selected
        page.keyboard.press("Enter")
        wait_for_result(page)
        expect(page.locator("#api-key")).to_be_hidden()
        assert "?" not in page.url


def test_page_uses_first_dropped_file_and_says_so(phone, stub_server):
    name = "long" * 40 + ".tif"
    phone.goto(str(stub_server.base_url))
    transfer = create_transfer(phone, {name: encode_image(SCENE_PIXELS, "TIFF", compression="tiff_lzw"), "b.png": b""})
    phone.dispatch_event("#drop-zone", "drop", {"dataTransfer": transfer})
    expect(phone.locator("#refined")).to_have_js_property("naturalWidth", 160)
    expect(phone.locator("#notice")).to_contain_text(f"one file at a time. It uses the first of your 2: {name}")
    expect(phone.locator("#notice")).to_be_in_viewport(ratio=1)
    assert phone.evaluate("document.documentElement.scrollWidth") <= 320

    paste = "clipboardData => document.dispatchEvent(new ClipboardEvent('paste', {clipboardData}))"
    phone.evaluate(paste, create_transfer(phone, {"pasted.png": SCENE_PNG}))
    wait_for_result(phone, "pasted.png")
    expect(phone.locator("#notice")).to_be_empty()


def test_page_scrolls_from_image_without_moving_divider(phone, stub_server):
    open_result(phone, stub_server)
    drag_fingers(phone, "#comparison", [(0.5, 0.3), (0.8, 0.32)])
    expect(phone.locator("#split")).to_have_value("80")
    assert phone.evaluate("scrollY") == 0
    drag_fingers(phone, "#comparison", [(0.2, 0.6), (0.22, 0.05)])
    assert phone.evaluate("scrollY") > 30
    expect(phone.locator("#split")).to_have_value("80")


def test_page_brush_selects_object_by_mouse(page, stub_server):
    open_drawing(page, stub_server, encode_image(SCENE_PIXELS, "TIFF", compression="tiff_lzw"))
    source = page.locator("#plain-image").screenshot()
    shown_pixels = np.array(Image.open(io.BytesIO(source)).convert("RGB").resize((160, 120)), float)
    assert np.median(np.abs(shown_pixels - SCENE_PIXELS)[SCENE_MASK == 3]) < 2

    drag_mouse(page, "#drawing", (0.6, 0.25), (0.9, 0.25))
    expect(page.locator("#scribble-instruction")).to_contain_text("Background brush")
    expect(page.locator("#scribble-mask")).to_be_disabled()
    select_brush(page, "Background")
    drag_mouse(page, "#drawing", (0.1, 0.75), (0.4, 0.75))
    expect(page.locator("#scribble-overlay")).to_have_js_property("naturalWidth", 160)

    # The strokes contradict the stub's halves, so they show in the mask.
    mask = download_pixels(page, "#scribble-mask")
    assert set(map(tuple, mask.reshape(-1, 3).tolist())) == {(0, 0, 0), OBJECT_COLOR}
    assert (mask[30, 97:143] == OBJECT_COLOR).all()
    assert not mask[90, 17:63].any()
    assert not mask[34:, 80:].any()
    alpha = download_pixels(page, "#scribble-cutout")[..., 3]
    assert (alpha[60, 20], alpha[60, 140]) == (255, 0)

    for button, stroke_count in (("#clear", 0), ("#undo", 2), ("#undo", 1)):
        page.click(button)
        expect(page.locator("#strokes path")).to_have_count(stroke_count)
        expect(page.locator("#scribble-overlay")).to_be_visible(visible=stroke_count == 2)


def test_page_brush_draws_by_touch_on_rotated_jpeg(phone, stub_server):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    open_drawing(phone, stub_server, encode_image(np.zeros((1200, 900, 3), np.uint8), "JPEG", exif=exif))
    scroll_offset = phone.evaluate("scrollY")
    drag_fingers(phone, "#drawing", [(0.75, 0.8), (0.75, 0.2)])
    assert phone.evaluate("scrollY") == scroll_offset
    select_brush(phone, "Background")
    drag_fingers(phone, "#drawing", [(0.25, 0.2), (0.25, 0.8)])
    mask = download_pixels(phone, "#scribble-mask")
    assert mask.shape == (900, 1200, 3)
    assert (mask[200:700, 900] == OBJECT_COLOR).all()
    assert not mask[200:700, 300].any()

    phone.locator("#drawing").scroll_into_view_if_needed()
    scroll_offset = phone.evaluate("scrollY")
    drag_fingers(phone, "#drawing", [(0.3, 0.3), (0.3, 0.8)], [(0.6, 0.3), (0.6, 0.8)])
    assert phone.evaluate("scrollY") < scroll_offset
    expect(phone.locator("#strokes path")).to_have_count(2)


def test_page_brush_draws_by_keyboard(page, stub_server):
    open_drawing(page, stub_server)
    page.locator("#drawing").focus()
    page.keyboard.down("Shift")
    for _ in range(5):
        page.keyboard.press("ArrowRight")
    page.keyboard.up("Shift")
    for key in ["Shift+Tab", "ArrowRight", "Tab", *["ArrowLeft"] * 10, "Space"]:  # a dot with the next brush
        page.keyboard.press(key)
    mask = download_pixels(page, "#scribble-mask")
    assert (mask[60, 80:96] == OBJECT_COLOR).all()
    assert not mask[60, 64].any()
    assert (mask[60, 70] == OBJECT_COLOR).all()
