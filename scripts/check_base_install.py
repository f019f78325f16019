"""Checks that Forerun works with no extra installed: the commands, the Python API and the server.

Run it with a Python that has Forerun installed, not in editable mode. Those files go into a wheel again, so nothing is
compiled, and pip installs that wheel with its own dependencies in a fresh environment.
"""

import json
import os
import re
import subprocess
import tempfile
import urllib.request
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
API = f"""
from importlib.util import find_spec
from forerun import LLM

extras = [name for name in ("torch", "transformers", "ray", "openai", "matplotlib") if find_spec(name)]
assert not extras, f"the base install brought {{extras}}"
with LLM({MODEL!r}) as llm:
    print(llm.generate({MESSAGES!r}, max_tokens=16).text)
"""
SECONDS = 300  # after which a step has hung


def repacked_wheel() -> Path:
    installed = distribution("forerun")
    tag = re.findall(r"Tag: (\S+)", installed.read_text("WHEEL") or "")[0]
    path = Path(f"forerun-{installed.version}-{tag}.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        for file in installed.files or ():
            if file.parts[0] != ".." and file.suffix != ".pyc" and file.name != "direct_url.json":  # pip made these
                wheel.write(str(file.locate()), str(file))
    return path


def expect(text: str, *command: str) -> None:
    output = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=SECONDS)
    assert text in output, f"{command} printed {output!r}"


def ask(url: str) -> object:
    response_format = {"type": "json_schema", "json_schema": {"name": "capital", "schema": SCHEMA}}
    body = {"model": "any", "messages": MESSAGES, "temperature": 0, "response_format": response_format}
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=SECONDS) as reply:
        return json.loads(json.load(reply)["choices"][0]["message"]["content"])


def check_server() -> None:
    command = ["timeout", str(SECONDS), "env/bin/forerun", "serve", "--model", MODEL, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        log = ""
        try:
            for line in server.stdout or ():
                log += line
                if address := re.search(r"http://127\.0\.0\.1:\d+/v1", line):
                    answer = ask(f"{address[0]}/chat/completions")
                    assert answer == {"city": "Paris"}, answer
                    return
            raise AssertionError("the server ended before it named its address")
        finally:
            server.terminate()
            print(log + server.communicate()[0], end="")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["FORERUN_HOME"] = str(Path(folder, "home"))
        os.environ.pop("PYTHONPATH", None)
        venv.create("env", symlinks=True, with_pip=True)
        subprocess.check_call(["env/bin/pip", "install", "-q", "--no-compile", repacked_wheel()])
        expect(distribution("forerun").version, "env/bin/forerun", "info")
        expect("Paris", "env/bin/forerun", "run", "--model", MODEL, "--max-tokens", "16", QUESTION)
        expect("Paris", "env/bin/python", "-c", API)
        check_server()
    print("The base install works.")


if __name__ == "__main__":
    main()
