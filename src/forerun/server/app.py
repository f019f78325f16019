"""The routes."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from starlette.exceptions import HTTPException

from forerun.models.encoders import Task
from forerun.server.auth import authenticate
from forerun.server.bodies import HeldBodies, read_body
from forerun.server.call import About, Answering, Call, Json, Parsed
from forerun.server.errors import ApiError, foreign_page
from forerun.server.isolation import SMALL_BODY_BYTES
from forerun.server.names import wish_in
from forerun.server.origins import Cors
from forerun.server.page import page_file
from forerun.server.protocols import (
    anthropic_request,
    chat_request,
    encodings,
    listings,
    llama,
    ollama_request,
    responses_request,
)
from forerun.server.stored import ResponseStore, not_stored
from forerun.server.transport import UNUSED_HEADER, AnswerResponse, error_response, json_response

# Each route that begins with /v1 answers without it too.
_ANSWERS: dict[str, Callable[[Call], Parsed]] = {
    "/v1/chat/completions": chat_request.parse_chat,
    "/v1/completions": chat_request.parse_completion,
    "/v1/responses": responses_request.parse_response,
    "/v1/messages": anthropic_request.parse_messages,
    "/api/chat": ollama_request.parse_chat,
    "/api/generate": ollama_request.parse_generate,
    "/completion": llama.parse_completion,
    "/infill": llama.parse_infill,
}
_INSPECTIONS: dict[str, Callable[[Call], Parsed]] = {
    "/v1/chat/completions/input_tokens": chat_request.parse_count,
    "/v1/responses/input_tokens": responses_request.parse_input_tokens,
    "/v1/messages/count_tokens": anthropic_request.parse_count_tokens,
    "/tokenize": llama.parse_tokenize,
    "/detokenize": llama.parse_detokenize,
    "/apply-template": llama.parse_apply_template,
}
_LISTINGS: dict[str, Callable[[list[About]], Json]] = {
    "/v1/models": listings.models,
    "/api/tags": listings.ollama_tags,
    "/api/ps": listings.ollama_running,
    "/api/version": listings.ollama_version,
}
_NOT_OUR_JOB = {
    r"(/v1)?/embed(ding)?": "this route is not supported; embeddings are at /v1/embeddings and /api/embed",
    r"(/v1)?/(images|audio|videos)/.*": "images, audio and video are not supported: this server reads only text",
    r"/api/(pull|push|create|copy|delete)": "this server runs the models that --model or --all name, and manages none",
}


@dataclass
class _Collected:
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def create_app(service: Answering, tenants: Collection[str], origins: re.Pattern[str]) -> FastAPI:
    app, store = FastAPI(openapi_url=None), ResponseStore(len(tenants))
    bodies = defaultdict[str | None, HeldBodies](HeldBodies)
    app.add_middleware(Cors, origins, UNUSED_HEADER)

    def route(methods: str, path: str, endpoint: Callable[..., object]) -> None:
        for spelled in {path, path.removeprefix("/v1")}:
            app.router.add_route(spelled, endpoint, methods.split())  # type: ignore[arg-type]

    def tenant_of(request: Request) -> str | None:
        return authenticate(request.headers, tenants, origins)

    async def answer(parse: Callable[[Call], Parsed], inspects: bool, request: Request) -> Response:
        tenant, reads_store = tenant_of(request), "/responses" in request.url.path

        def call_of(body: bytes) -> Call:
            return Call(parse, body, tenant, inspects, store.named_in(tenant, body) if reads_store else {})

        keep = partial(store.keep, tenant)
        return AnswerResponse(lambda body: service.answer(call_of(body)), keep, bodies[tenant], may_stream=not inspects)

    async def encode(task: Task, parse: Callable[[bytes], object], request: Request) -> Response:
        tenant = tenant_of(request)

        def call_of(body: bytes) -> Call:
            return Call(None, body, tenant, task=task, parse_inputs=parse)

        keep = partial(store.keep, tenant)
        return AnswerResponse(lambda body: service.answer(call_of(body)), keep, bodies[tenant], may_stream=False)

    async def list_models(listing: Callable[[list[About]], Json], request: Request) -> Response:
        tenant_of(request)
        return json_response(listing(await service.models()))

    async def one_model(request: Request) -> Response:
        tenant_of(request)
        return json_response(listings.model(await service.describe(request.path_params["name"])))

    async def llama_props(request: Request) -> Response:
        tenant_of(request)
        name = request.query_params.get("model", "")
        return json_response(listings.llama_props(await service.describe(name, loads=True)))

    async def ollama_show(request: Request) -> Response:
        with bodies[tenant_of(request)].counting() as add:
            body = await read_body(request, add)
        if len(body) > SMALL_BODY_BYTES:
            raise ApiError(413, f"the request is larger than this route's limit of {SMALL_BODY_BYTES} bytes")
        wish = wish_in(body)
        return json_response(listings.ollama_show(await service.describe(str(wish.model or wish.name or ""))))

    async def stored_response(request: Request) -> Response:
        tenant, name = tenant_of(request), request.path_params["name"]
        if not (found := name.startswith("resp_") and store.find(tenant, name.removeprefix("resp_"))):
            raise not_stored("the path", 404)
        if request.method != "DELETE":
            return Response(found.response, media_type="application/json")
        store.drop(tenant, found.call_id)
        return json_response({"id": name, "object": "response.deleted", "deleted": True})

    async def health(request: Request) -> Response:
        await service.models()
        return json_response({"status": "ok"})

    async def home(request: Request) -> Response:
        """A browser gets the page. Ollama's clients look for a server here."""
        response = (
            page_file("index.html") if "text/html" in request.headers.get("accept", "") else await health(request)
        )
        response.headers.add_vary_header("Accept")
        return response

    async def asset(request: Request) -> Response:
        return page_file(request.path_params["name"])

    async def metrics(request: Request) -> Response:
        found = await service.metrics(tenant_of(request))
        # The process's time and memory would tell one key of another's work.
        shown = [metric for metric in found if len(tenants) <= 1 or not metric.name.startswith("process_")]
        return Response(generate_latest(_Collected(shown)), media_type=CONTENT_TYPE_LATEST)

    for path, parse in (_ANSWERS | _INSPECTIONS).items():
        route("POST", path, partial(answer, parse, path in _INSPECTIONS))
    for path, read in encodings.EMBEDDINGS.items():
        route("POST", path, partial(encode, "embedding", read))
    for path, read in encodings.RERANKINGS.items():
        route("POST", path, partial(encode, "reranking", read))
    for path, listing in _LISTINGS.items():
        route("GET", path, partial(list_models, listing))
    route("GET", "/v1/models/{name:path}", one_model)
    route("GET", "/props", llama_props)
    route("POST", "/api/show", ollama_show)
    route("GET DELETE", "/v1/responses/{name}", stored_response)
    route("GET", "/v1/health", health)
    route("GET", "/", home)
    route("GET", "/page/{name}", asset)
    route("GET", "/metrics", metrics)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error, request)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path, origin = request.url.path, request.headers.get("origin")
        if request.method == "OPTIONS" and origin and not origins.fullmatch(origin):
            return error_response(foreign_page(), request)
        if request.method == "OPTIONS" and error.status_code == 405:
            return Response(status_code=204, headers=error.headers)
        for pattern, message in _NOT_OUR_JOB.items():
            if re.fullmatch(pattern, path):
                return error_response(ApiError(404, message, code="not_supported"), request)
        message = f"{error.detail}: {request.method} {path}"
        return error_response(ApiError(error.status_code, message, reason=error.detail), request)

    return app
