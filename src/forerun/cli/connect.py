"""`forerun connect`: a coding agent's settings for the running server. They are printed, and never hold a key."""

import argparse
import json
import os
import re
import warnings
from collections.abc import Callable
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

from forerun.cli.terminal import note
from forerun.errors import ForerunError, InputError

KEY_VARIABLE = "FORERUN_API_KEY"
_LEAST_CONTEXT = 16_384  # an agent's first prompt alone can take a third of it
_LONGEST_WAIT_SECONDS = 3600  # for a whole answer, which a long prompt on a CPU can need


class Server(NamedTuple):
    url: str
    model: str
    context: int
    needs_key: bool

    @property
    def longest_answer(self) -> int:
        """Agents set this much of the context aside."""
        return min(self.context // 4, 32_000)


def _text(value: str) -> str:
    """A string of TOML and of YAML."""
    return json.dumps(value, ensure_ascii=False)


def _codex(server: Server) -> str:
    return (
        f"""\
model = {_text(server.model)}
model_provider = "forerun"
model_context_window = {server.context}
web_search = "disabled"

[model_providers.forerun]
name = "Forerun"
base_url = {_text(f"{server.url}/v1")}
wire_api = "responses"
"""
        + f'env_key = "{KEY_VARIABLE}"\n' * server.needs_key
    )


def _opencode(server: Server) -> str:
    options = {"baseURL": f"{server.url}/v1", "timeout": 1000 * _LONGEST_WAIT_SECONDS}
    options |= {"apiKey": f"{{env:{KEY_VARIABLE}}}"} if server.needs_key else {}
    model = {"limit": {"context": server.context, "output": server.longest_answer}}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {server.model: model}}
    # Without a small model of ours, it would have the titles of conversations made elsewhere.
    chosen = dict.fromkeys(["model", "small_model"], f"forerun/{server.model}")
    return json.dumps(chosen | {"provider": {"forerun": provider}}, indent=2) + "\n"


def _claude(server: Server) -> str:
    tiers = ("DEFAULT_OPUS_", "DEFAULT_SONNET_", "DEFAULT_HAIKU_")
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        **({} if server.needs_key else {"ANTHROPIC_AUTH_TOKEN": "unused"}),
        **{f"ANTHROPIC_{tier}MODEL": server.model for tier in ("", *tiers)},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.longest_answer),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "API_TIMEOUT_MS": str(1000 * _LONGEST_WAIT_SECONDS),
    }
    return json.dumps({"env": variables}, indent=2) + "\n"


def _continue(server: Server) -> str:
    return f"""\
name: Forerun
version: 1.0.0
schema: v1
models:
  - name: {_text(server.model)}
    provider: openai
    model: {_text(server.model)}
    apiBase: {_text(f"{server.url}/v1")}
    apiKey: {f"${{{{ secrets.{KEY_VARIABLE} }}}}" if server.needs_key else "unused"}
    roles: [chat, edit, apply]
    capabilities: [tool_use]
    defaultCompletionOptions: {{contextLength: {server.context}, maxTokens: {server.longest_answer}}}
"""


class Recipe(NamedTuple):
    settings: Callable[[Server], str]
    use: str
    key_variable: str = KEY_VARIABLE


RECIPES = {
    "codex": Recipe(_codex, "Save this as ~/.codex/forerun.config.toml, and run: codex --profile forerun"),
    "opencode": Recipe(
        _opencode, "Save this as opencode.json in your project, or merge it into yours, and run: opencode"
    ),
    "claude": Recipe(
        _claude, "Save this as forerun.json, and run: claude --settings forerun.json", "ANTHROPIC_AUTH_TOKEN"
    ),
    "continue": Recipe(
        _continue,
        "Save this as forerun.yaml, and run: cn --config forerun.yaml; or add its model to ~/.continue/config.yaml",
    ),
}


def _properties(url: str, model: str | None, key: str) -> Any:
    """None if the key is refused."""
    request = Request(f"{url}/props?{urlencode({'model': model or ''})}")
    request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=_LONGEST_WAIT_SECONDS) as response:
            return json.load(response)
    except HTTPError as error:
        if error.code == 401:
            return None
        if error.code == 404 and model:
            raise InputError(f"the server at {url} does not serve {model}") from None
        raise ForerunError(f"the server at {url} answers with the status {error.code}") from None
    except (OSError, HTTPException, ValueError):
        raise ForerunError(f"no Forerun answers at {url}; start `forerun serve`, or give its --url") from None


def connect(options: argparse.Namespace) -> None:
    url, recipe = options.url.rstrip("/").removesuffix("/v1"), RECIPES[options.agent]
    if not re.fullmatch(r"https?://[^\s@?#]+", url, re.IGNORECASE):
        raise InputError(f"--url must be like http://127.0.0.1:8000, not {options.url!r}")
    keyless = _properties(url, options.served, "")
    match _properties(url, options.served, os.environ.get(KEY_VARIABLE, "").strip()) if keyless is None else keyless:
        case {"model_alias": str(model), "default_generation_settings": {"n_ctx": int(context)}, "disk_cache": keeps}:
            print(recipe.settings(Server(url, model, context, keyless is None)), end="", flush=True)
        case None:
            raise InputError(f"the server at {url} needs a key; set {KEY_VARIABLE} to one of its own")
        case _:
            raise ForerunError(f"the server at {url} is not Forerun, or is an older one")
    if options.served and options.served.lower() != model.lower():
        note(f"For {options.served}, the server answers with {model}.")
    note(recipe.use + f"\nThe agent reads your key from {recipe.key_variable}." * (keyless is None))
    if context < _LEAST_CONTEXT:
        warnings.warn(f"a context of {context} tokens is too short for most agents", stacklevel=1)
    if not keeps:
        note("With `forerun serve --disk-cache-gb 20`, a restart would not read the agent's long prompt again.")
