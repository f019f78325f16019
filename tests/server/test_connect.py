"""`forerun connect`, against running servers."""

import json
import socket
import tomllib

import anthropic
import pytest
import yaml
from support.servers import user

from forerun.cli import connect
from forerun.cli.commands import AGENTS


def url_and_model(agent, text):
    if agent == "codex":
        settings = tomllib.loads(text)
        return settings["model_providers"][settings["model_provider"]]["base_url"], settings["model"]
    if agent == "opencode":
        name, _, model = json.loads(text)["model"].partition("/")
        provider = json.loads(text)["provider"][name]
        assert model in provider["models"]
        return provider["options"]["baseURL"], model
    if agent == "claude":
        variables = json.loads(text)["env"]
        return variables["ANTHROPIC_BASE_URL"] + "/v1", variables["ANTHROPIC_MODEL"]
    [model] = yaml.safe_load(text)["models"]
    return model["apiBase"], model["model"]


@pytest.mark.parametrize("agent", AGENTS)
def test_the_settings_name_the_server_and_never_hold_its_key(cli, puppet, monkeypatch, agent):
    url = f"http://127.0.0.1:{puppet.port}/v1"
    status, output, errors = cli("connect", agent, "--url", url)
    assert (status, output, "set FORERUN_API_KEY" in errors) == (2, "", True)
    monkeypatch.setenv("FORERUN_API_KEY", "bob")
    status, output, errors = cli("connect", agent.upper(), "--url", url)
    assert (status, url_and_model(agent, output), "30000" in output) == (0, (url, "puppet"), True)
    assert ("bob" in output + errors, "--disk-cache-gb" in errors) == (False, True)


@pytest.mark.parametrize("agent", AGENTS)
def test_a_model_s_name_stays_text(agent):
    name = 'a/"b": #c\n[d]\\ é😀'
    text = connect.RECIPES[agent].settings(connect.Server("http://a", name, 99, needs_key=True))
    assert url_and_model(agent, text) == ("http://a/v1", name)


def test_anthropic_s_client_reaches_the_server_with_claude_code_s_settings(cli, small, monkeypatch):
    variables = json.loads(cli("connect", "claude", "--url", f"http://127.0.0.1:{small.port}")[1])["env"]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    client = anthropic.Anthropic(http_client=anthropic.DefaultHttpxClient(trust_env=False))
    assert client.base_url.port == small.port
    message = client.beta.messages.create(model=variables["ANTHROPIC_MODEL"], max_tokens=2, messages=user("a"))
    assert message.model == variables["ANTHROPIC_MODEL"]


def test_without_a_server_it_says_what_to_do(cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, _, errors = cli("connect", "codex", "--url", f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert (status, "forerun serve" in errors) == (1, True)
    assert cli("connect", "codex", "--url", "localhost:8000")[0] == 2
