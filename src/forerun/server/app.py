"""The routes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from starlette.exceptions import HTTPException

from forerun.server.auth import authenticate
from forerun.server.call import Answering, Call, Parsed
from forerun.server.errors import ApiError
from forerun.server.protocols.openai_request import parse_chat, parse_completion
from forerun.server.responses import AnswerResponse, error_response, json_response


@dataclass
class _Collected:
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def create_app(service: Answering, tenants: Collection[str]) -> FastAPI:
    app = FastAPI(openapi_url=None)

    def answer(request: Request, parse: Callable[[Call], Parsed]) -> Response:
        tenant = authenticate(request.headers, tenants)
        return AnswerResponse(lambda body: service.answer(Call(parse, body, tenant)))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return answer(request, parse_chat)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return answer(request, parse_completion)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        authenticate(request.headers, tenants)
        return json_response({"object": "list", "data": [await service.describe()]})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        authenticate(request.headers, tenants)
        if (about := await service.describe())["id"] != name:
            raise ApiError(404, f"this server runs only {about['id']}", "model", "model_not_found")
        return json_response(about)

    @app.get("/health")
    async def health() -> Response:
        await service.describe()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        authenticate(request.headers, tenants)
        return Response(generate_latest(_Collected(await service.metrics())), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return error_response(ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}"))

    return app
