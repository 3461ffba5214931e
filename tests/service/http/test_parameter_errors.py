import pytest

from helpers.server import get_error_message
from helpers.stub_server import run_stub_server


@pytest.fixture(scope="module")
def stub_server():
    with run_stub_server() as client:
        yield client


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("segment?iteration=3", "unknown parameter 'iteration': did you mean iterations?"),
        ("segment?iterations=many", "the parameter iterations must be an integer"),
        ("segment?hue=-8&denoise=maybe", "the parameter denoise must be true or false; the parameter hue must be at"),
        ("segment?network_side=0", "the parameter network_side must be auto, full, or an integer"),
        ("image-segmentation?modle=b", "unknown parameter 'modle': did you mean model?"),
        ("refine?confidence=0.5", "the parameter confidence must be greater than 0.5"),
    ],
)
def test_parameter_error_names_the_parameter(stub_server, path, expected):
    assert get_error_message(stub_server.post(f"/v1/{path}"), 422).startswith(expected)


def test_parameter_error_lists_the_parameters_of_the_route(stub_server):
    message = get_error_message(stub_server.post("/v1/segment?stretch=1"), 422)
    known_names = message.removeprefix("unknown parameter 'stretch': this route takes ").split(", ")
    assert {"format", "denoise"} <= set(known_names)
    assert "stretch" not in known_names


def test_statistics_route_names_the_unsupported_extension(stub_server):
    assert "statistics extension" in get_error_message(stub_server.get("/v2/models/stub/stats"), 404)
