from typing import Annotated

import pytest
from fastapi import FastAPI, Header, Query, Request, Response
from fastapi.testclient import TestClient
from pydantic import BaseModel, model_validator

from crispseg.models.errors import InvalidInputError
from crispseg.service.http import cached_route
from crispseg.service.http.cached_route import CachedParameterRoute


@pytest.fixture
def client():
    app = FastAPI()
    app.router.route_class = CachedParameterRoute
    client = TestClient(app)
    client.validated_counts = []

    class Options(BaseModel):
        count: int = 0

        @model_validator(mode="after")
        def record_validation(self):
            client.validated_counts.append(self.count)
            return self

    @app.post("/items/{name}")
    async def post_item(request: Request, name: str, options: Annotated[Options, Query()]) -> Response:
        return Response(f"{name} {options.count} {(await request.body()).decode()}")

    @app.post("/header")
    async def post_header(request: Request, color: Annotated[str, Header()]) -> Response:
        return Response(color)

    return client


def test_cached_route_validates_each_url_once(client):
    for body in ("first", "second"):
        for name, count in (("a", 1), ("a", 2), ("b", 1)):
            assert client.post(f"/items/{name}?count={count}", content=body).text == f"{name} {count} {body}"
        assert client.post("/items/a?count=many").status_code == 422
    assert client.validated_counts == [1, 2, 1]


def test_cached_route_bounds_its_cache(client, monkeypatch):
    monkeypatch.setattr(cached_route, "MAX_CACHED_URL_COUNT", 2)
    for count in (1, 2, 3, 1):
        client.post(f"/items/a?count={count}")
    assert client.validated_counts == [1, 2, 3, 1]


def test_cached_route_reads_headers_of_every_request(client):
    assert [client.post("/header", headers={"color": color}).text for color in ("red", "blue")] == ["red", "blue"]


def test_cached_route_refuses_repeated_parameter(client):
    with pytest.raises(InvalidInputError, match="'count' is given 2 times"):
        client.post("/items/a?count=1&count=2")
