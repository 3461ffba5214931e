"""The back end's routes on a stub engine, with mock servers on loopback as Label Studio and as another host."""

import base64
import gzip
from contextlib import contextmanager

import pytest

from crispseg.service import metrics
from crispseg.service.integrations.label_studio.requests import MAX_JSON_BYTES, MAX_TASK_COUNT

from helpers.mock_label_studio import LEGACY_TOKEN, REFRESH_TOKEN, run_mock_label_studio
from helpers.server import get_error_message, make_solid_image, wait_until
from helpers.stub_server import run_stub_server

PATH = "/v1/label-studio"
IMAGE_PATH = "/data/upload/1/a.png"
IMAGE = make_solid_image("red", (64, 48))
LABEL_CONFIG = (
    '<View><Image name="image" value="$image"/>'
    '<BrushLabels name="tag" toName="image"><Label value="Object"/></BrushLabels></View>'
)
API_KEY = "key:with colon"


@pytest.fixture(scope="module")
def shared_label_studio():
    with run_mock_label_studio() as server:
        server.add_file(IMAGE_PATH, IMAGE)
        yield server


@pytest.fixture
def label_studio(shared_label_studio):
    shared_label_studio.requested_paths.clear()
    return shared_label_studio


@pytest.fixture(scope="module")
def other_host():
    with run_mock_label_studio() as server:
        server.add_file(IMAGE_PATH, IMAGE)
        yield server


@contextmanager
def run_back_end(url, token=LEGACY_TOKEN, **settings):
    with run_stub_server(label_studio_url=url, label_studio_token=token, api_key=API_KEY, **settings) as client:
        client.auth = ("anyone", API_KEY)
        yield client


@pytest.fixture(scope="module")
def back_end(shared_label_studio):
    with run_back_end(shared_label_studio.url, max_body_bytes=10_000, max_pixels=10_000) as client:
        yield client


def predict_urls(client, *urls, path=PATH):
    tasks = [{"id": index, "data": {"image": url}} for index, url in enumerate(urls)]
    return client.post(f"{path}/predict", json={"tasks": tasks, "label_config": LABEL_CONFIG})


def test_label_studio_is_off_by_default():
    with run_stub_server() as client:
        assert client.get(f"{PATH}/health").status_code == 404
        assert predict_urls(client, IMAGE_PATH).status_code == 404


@pytest.mark.parametrize("path", [PATH, f"{PATH}/models/stub"])
def test_label_studio_connects_and_predicts(back_end, path):
    assert back_end.get(f"{path}/health").json() == {"status": "UP"}
    assert back_end.post(f"{path}/setup", json={"schema": LABEL_CONFIG}).json() == {"model_version": "crispseg-stub"}
    (prediction,) = predict_urls(back_end, IMAGE_PATH, path=path).json()["results"]
    (region,) = prediction["result"]
    assert prediction["model_version"] == "crispseg-stub"
    assert (region["original_width"], region["original_height"]) == (64, 48)
    assert region["value"]["brushlabels"] == ["Object"]
    wait_until(lambda: back_end.get_reserved_bytes() == 0, seconds=5)


def test_label_studio_refuses_unknown_model(back_end):
    assert "'stub'" in get_error_message(back_end.get(f"{PATH}/models/other/health"), 404)


def test_label_studio_setup_refuses_configuration_without_brush_labels(back_end):
    assert "<BrushLabels>" in get_error_message(back_end.post(f"{PATH}/setup", json={"schema": "<View/>"}), 422)


def test_label_studio_setup_does_not_change_the_address(back_end, other_host):
    back_end.post(f"{PATH}/setup", json={"schema": LABEL_CONFIG, "hostname": other_host.url, "access_token": "other"})
    assert predict_urls(back_end, IMAGE_PATH).status_code == 200
    assert other_host.requested_paths == []


def test_label_studio_needs_the_api_key(back_end):
    def get_status_code(authorization):
        return back_end.get(f"{PATH}/health", auth=None, headers={"Authorization": authorization}).status_code

    assert get_status_code(f"Bearer {API_KEY}") == 200
    assert {get_status_code(value) for value in ("", "Basic", "Basic a", "Basic YTpi", b"Basic \xff")} == {401}
    assert back_end.get("/v1/models").status_code == 401  # only these routes take Basic authentication


def test_label_studio_requests_are_counted(back_end):
    def count_requests():
        samples = metrics.REQUESTS.collect()[0].samples
        labels = {"route": f"{PATH}/predict", "status": "200", "model": "stub"}
        return sum(sample.value for sample in samples if sample.labels == labels and sample.name.endswith("_total"))

    back_end.get("/healthz")  # a request is counted after its response
    initial_count = count_requests()
    predict_urls(back_end, IMAGE_PATH)
    back_end.get("/healthz")
    assert count_requests() == initial_count + 1


@pytest.mark.parametrize("url", ["{own}/data/upload/1/a.png", "/data/moved.png", "s3://bucket/a.png"])
def test_label_studio_fetches_its_own_files(back_end, label_studio, url):
    label_studio.add_redirect("/data/moved.png", IMAGE_PATH)
    label_studio.add_file(f"/tasks/0/resolve/?fileuri={base64.urlsafe_b64encode(url.encode()).decode()}", IMAGE)
    assert predict_urls(back_end, url.format(own=label_studio.url)).status_code == 200


FOREIGN_URLS = [
    "http://{other}/data/upload/1/a.png",
    "//{other}/data/upload/1/a.png",
    "http://{own}@{other}/data/upload/1/a.png",
    "https://{own}/data/upload/1/a.png",
    "/api/projects",
    "/data/../api/projects",
    "/data/%2e%2e/api/projects",
    "/data/..%2fapi/projects",
]


def format_url(template, label_studio, other_host):
    return template.format(own=label_studio.url.removeprefix("http://"), other=other_host.url.removeprefix("http://"))


@pytest.mark.parametrize("url", [*FOREIGN_URLS, "", "http://[", "data:image/png;base64,AAAA"])
def test_label_studio_fetches_nothing_else(back_end, label_studio, other_host, url):
    response = predict_urls(back_end, format_url(url, label_studio, other_host))
    assert "no other address" in get_error_message(response, 422)
    assert label_studio.requested_paths == other_host.requested_paths == []


@pytest.mark.parametrize("location", FOREIGN_URLS)
def test_label_studio_follows_no_redirect_elsewhere(back_end, label_studio, other_host, location):
    label_studio.add_redirect("/data/redirect.png", format_url(location, label_studio, other_host))
    assert "redirected" in get_error_message(predict_urls(back_end, "/data/redirect.png"), 502)
    assert label_studio.requested_paths == ["/data/redirect.png"]
    assert other_host.requested_paths == []


def test_label_studio_ends_a_redirect_loop(back_end, label_studio):
    label_studio.add_redirect("/data/loop.png", "/data/loop.png")
    assert "more than 3 times" in get_error_message(predict_urls(back_end, "/data/loop.png"), 502)


def test_label_studio_stays_under_its_path_and_ignores_proxies(label_studio, other_host, monkeypatch):
    monkeypatch.setenv("http_proxy", other_host.url)
    monkeypatch.setenv("no_proxy", "")
    label_studio.add_file(f"/studio{IMAGE_PATH}", IMAGE)
    with run_back_end(f"{label_studio.url}/studio") as client:
        assert predict_urls(client, IMAGE_PATH).status_code == 200
        assert predict_urls(client, f"/studio{IMAGE_PATH}").status_code == 200
        assert predict_urls(client, label_studio.url + IMAGE_PATH).status_code == 422
    assert label_studio.requested_paths == [f"/studio{IMAGE_PATH}"] * 2
    assert other_host.requested_paths == []


def test_label_studio_refreshes_an_expired_access_token(label_studio):
    with run_back_end(label_studio.url, REFRESH_TOKEN + "\n") as client:
        assert predict_urls(client, IMAGE_PATH, IMAGE_PATH).json()["errors"] == []
        label_studio.access_token += "-rotated"
        assert predict_urls(client, IMAGE_PATH).status_code == 200
    assert label_studio.requested_paths.count("/api/token/refresh/") == 2


@pytest.mark.parametrize("token", ["wrong-secret", "wrong.secret.signature", "invalid\nsecret"])
def test_label_studio_errors_omit_the_token(label_studio, caplog, token):
    with run_back_end(label_studio.url, token) as client:
        message = get_error_message(predict_urls(client, IMAGE_PATH), 502)
    assert message in [getattr(record, "error", None) for record in caplog.records]
    assert "secret" not in message + repr([vars(record) for record in caplog.records])


OVERSIZED_FILES = {
    "declared size": (bytes(10_001), None),
    "undeclared size": (bytes(10_001), {}),
    "decompressed size": (gzip.compress(bytes(10_001)), {"Content-Encoding": "gzip"}),
    "pixels": (make_solid_image("red", (101, 100)), None),
}


@pytest.mark.parametrize("case", OVERSIZED_FILES)
def test_label_studio_images_have_the_limits_of_uploads(back_end, label_studio, case):
    label_studio.add_file("/data/large.png", *OVERSIZED_FILES[case])
    assert "10,000" in get_error_message(predict_urls(back_end, "/data/large.png"), 413)
    wait_until(lambda: back_end.get_reserved_bytes() == 0, seconds=5)


def test_label_studio_ends_a_stalled_download(label_studio):
    label_studio.add_file("/data/stalled.png", IMAGE[:50], {"Content-Length": len(IMAGE)})
    with run_back_end(label_studio.url, upload_timeout=0.3) as client:
        assert "Label Studio" in get_error_message(predict_urls(client, "/data/stalled.png"), 502)
        wait_until(lambda: client.get_reserved_bytes() == 0, seconds=5)


def test_label_studio_failed_task_does_not_affect_the_others(back_end):
    document = predict_urls(back_end, "/data/missing.png", IMAGE_PATH, None).json()
    assert [bool(result) for result in document["results"]] == [False, True, False]
    assert "status 404" in document["errors"][0]
    assert "no URL" in document["errors"][1]


def test_label_studio_gets_one_empty_result_for_a_large_batch(label_studio):
    with run_back_end(label_studio.url) as client:
        assert len(predict_urls(client, *[IMAGE_PATH] * MAX_TASK_COUNT).json()["results"]) == MAX_TASK_COUNT
        assert predict_urls(client, *[IMAGE_PATH] * (MAX_TASK_COUNT + 1)).json()["results"] == [[]]
        assert predict_urls(client, IMAGE_PATH, " " * MAX_JSON_BYTES).json()["results"] == [[]]
