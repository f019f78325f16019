"""`forerun serve` as a real process on loopback."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import time
from functools import cached_property

from prometheus_client.parser import text_string_to_metric_families
from support.models import command

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def user(text):
    return [{"role": "user", "content": text}]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Endpoint:
    """Each client is imported on first use, as the tests of a wheel have none."""

    def __init__(self, port, key="unused"):
        self.port, self.key = port, key

    @cached_property
    def client(self):
        import openai

        url, direct = f"http://127.0.0.1:{self.port}/v1", openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=url, api_key=self.key, max_retries=0, timeout=120, http_client=direct)

    @cached_property
    def anthropic(self):
        import anthropic

        url, direct = f"http://127.0.0.1:{self.port}", anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=url, api_key=self.key, max_retries=0, timeout=120, http_client=direct)

    @cached_property
    def ollama(self):
        import ollama

        headers = {"Authorization": f"Bearer {self.key}"}
        return ollama.Client(f"http://127.0.0.1:{self.port}", headers=headers, timeout=120, trust_env=False)

    def chat(self, messages, **fields):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.client.chat.completions.create(model="any", messages=messages, **{"temperature": 0} | fields)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model="any", prompt=prompt, **{"temperature": 0} | fields)

    def send(self, route, body=None, method=None, **headers):
        """The connection, with the reply left unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key}"} | headers
        connection.request(method or ("GET" if body is None else "POST"), route, data, headers)
        return connection

    def ask(self, route, body=None, **headers):
        with contextlib.closing(self.send(route, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def exchange(self, route, body=None, **headers):
        """The status, the headers and the JSON."""
        with contextlib.closing(self.send(route, body, **headers)) as connection:
            response = connection.getresponse()
            text = response.read()
            return response.status, response.headers, json.loads(text) if text.startswith((b"{", b"[")) else text

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        every = [sample for family in families for sample in family.samples]
        return [sample for sample in every if sample.name == name and labels.items() <= sample.labels.items()]

    def metric(self, name, **labels):
        return sum(sample.value for sample in self.samples(name, **labels))

    @property
    def idle(self):
        return self.metric("forerun_queue") == self.metric("forerun_cache_tokens", state="running") == 0


@contextlib.contextmanager
def serving(folder, *arguments, key="unused", command=command):
    """Yields an Endpoint that also has the `process` and its `log`. `folder` holds all that it stores."""
    folder.mkdir(exist_ok=True)
    log, environment = folder / "log", os.environ | {"FORERUN_HOME": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    with log.open("w") as file:
        process = subprocess.Popen(command("serve", "--port", 0, *arguments), stdout=file, stderr=file, env=environment)
    try:
        until(lambda: "serving on" in log.read_text("utf-8") or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text("utf-8")
        endpoint = Endpoint(int(re.search(r"serving on http://127.0.0.1:(\d+)/v1", log.read_text("utf-8"))[1]), key)
        endpoint.process, endpoint.log = process, log
        yield endpoint
    finally:
        process.terminate()
        process.wait()
