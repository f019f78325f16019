"""The routes, and who may use them."""

import asyncio
import re
from collections.abc import Collection
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from forerun.server.call import Answering, Call
from forerun.server.fields import MAX_BODY_BYTES, Body, ChatBody, CompletionBody
from forerun.server.refusal import ApiError
from forerun.server.responses import AnswerResponse, error_response, json_response
from forerun.server.settings import owner_of

_BODY_SECONDS = 60
_LOCAL_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


@dataclass
class _Collected:
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def _admitted(request: Request, owners: Collection[str]) -> str | None:
    """Whose request it is. With no keys, all are one user's."""
    if not owners:
        # Any web page can make a browser post to loopback.
        if (origin := request.headers.get("origin")) and not _LOCAL_PAGE.fullmatch(origin):
            raise ApiError(403, "a server without --api-key takes no requests from other sites' pages")
        return None
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or (owner := owner_of(key.strip())) not in owners:
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
    return owner


async def _read(request: Request) -> bytes:
    too_large = ApiError(413, f"the request is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                data += piece
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the request did not arrive whole within {_BODY_SECONDS} seconds") from None
    return bytes(data)


def create_app(service: Answering, owners: Collection[str]) -> FastAPI:
    app = FastAPI(openapi_url=None)

    async def answer(request: Request, kind: type[Body]) -> Response:
        owner = _admitted(request, owners)
        body = kind.parse(await _read(request))
        return AnswerResponse(service.answer(Call(body, owner)), streams=body.stream)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, CompletionBody)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        _admitted(request, owners)
        return json_response({"object": "list", "data": [await service.describe()]})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        _admitted(request, owners)
        if (about := await service.describe())["id"] != name:
            raise ApiError(404, f"this server runs only {about['id']}", "model", "model_not_found")
        return json_response(about)

    @app.get("/health")
    async def health() -> Response:
        await service.describe()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        _admitted(request, owners)
        return Response(generate_latest(_Collected(await service.metrics())), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return error_response(ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}"))

    return app
