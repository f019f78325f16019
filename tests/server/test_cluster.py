"""The Ray Serve application, on a local cluster of two replicas."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from support.servers import COMPLETE, Endpoint, until, user

from forerun import InputError
from forerun.cluster import build

LONG = {"max_tokens": 6000, "seed": 3, "temperature": 1, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, roomy):
    home = tmp_path_factory.mktemp("cluster")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = Path(__file__).parents[1] / "support" / "local_cluster.py"
    arguments = f"model={roomy}", "cpus=1", "min_replicas=2", "max_replicas=3", "target_requests=2", "backend=native"
    arguments += ("learn=true",)
    environment = os.environ | {"FORERUN_HOME": str(home), "FORERUN_API_KEYS": "one,two"}
    log = home / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(
            [sys.executable, script, str(port), *arguments],
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            env=environment,
            bufsize=0,
        ) as process,
    ):
        until(lambda: "ready\n" in log.read_text().splitlines(keepends=True) or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text()
        endpoint = Endpoint(port, "one")
        endpoint.kill = lambda replica: process.stdin.write(f"{replica}\n".encode())
        until(lambda: len(running(endpoint)) == 2)
        yield endpoint
    assert list((home / "tables").glob("*.key-*.npz")), "the replicas did not save their tables"
    assert "swordfish" not in log.read_text()


def running(cluster):
    return {sample.labels["replica"]: sample.value for sample in cluster.samples("forerun_queue", state="running")}


def test_the_routes_and_the_answers_are_a_single_server_s(cluster, small):
    assert cluster.chat("swordfish", max_tokens=20).choices == small.chat("swordfish", max_tokens=20).choices
    assert cluster.client.models.list().data[0].id == small.client.models.list().data[0].id
    assert cluster.ask("/health")[0] == 200
    with pytest.raises(openai.BadRequestError, match="swordfish"):
        cluster.chat("hi", response_format={"type": "json_schema", "json_schema": {"schema": {"type": "swordfish"}}})
    with pytest.raises(openai.AuthenticationError):
        Endpoint(cluster.port, "three").chat("hi")


def test_the_other_protocols_and_stored_responses(cluster, small):
    def answers(server):
        fields = {"max_output_tokens": 9, "temperature": 0}
        *_, first = server.client.responses.create(input="one", stream=True, **fields)
        second = server.client.responses.create(input="two", previous_response_id=first.response.id, **fields)
        parts = server.ollama.generate("any", "one", options={"num_predict": 9, "temperature": 0}, stream=True)
        _, headers, counted = server.exchange("/v1/messages/count_tokens", {"messages": user("one"), "new": 1})
        return second.output_text, [part.response for part in parts], counted, headers["X-Forerun-Unused"]

    assert answers(cluster) == answers(small)


def test_a_conversation_keeps_to_its_replica(cluster):
    for number in range(16):
        messages = user(f"{number} is a number that I would like to hear much more about")
        first = cluster.chat(messages, max_tokens=2)
        second = cluster.chat([*messages, first.choices[0].message, *user("more")], max_tokens=2)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1
    assert len(cluster.samples("forerun_answers_total", outcome="length")) == 2


def test_a_stream_outlives_its_replica_which_is_then_replaced(cluster, small):
    stream = cluster.complete("go", stream=True, **LONG)
    chunks = [next(stream) for _ in range(20)]
    [busy] = [replica for replica, count in running(cluster).items() if count]
    cluster.kill(busy)
    chunks += stream
    assert "".join(chunk.choices[0].text for chunk in chunks) == small.complete("go", **LONG).choices[0].text
    until(lambda: busy not in (replicas := running(cluster)) and len(replicas) == 2, 120)
    assert cluster.metric("forerun_tokens_total", kind="generated") >= 6000  # so a survivor gave the whole answer


def test_load_starts_a_replica_and_disconnects_stop_the_work(cluster):
    with contextlib.ExitStack() as stack:
        for number in range(8):
            body = {"prompt": str(number), "max_tokens": 150_000, "ignore_eos": True}
            stack.callback(cluster.send(COMPLETE, body).close)
        until(lambda: len(running(cluster)) == 3, 180)
    until(lambda: cluster.idle)


def test_arguments_are_checked():
    for arguments, cause in ({"modle": "x"}, "modle"), ({"min_replicas": 3, "max_replicas": 2}, "max_replicas"):
        with pytest.raises(InputError, match=cause):
            build(arguments)
