"""A batch and the Serve application on two Ray nodes, one of which is killed."""

import json
import shutil
import subprocess
import sys

import pytest
from support import two_nodes
from support.batches import answers_in, request, write_lines
from support.models import command, write_model

from forerun import LLM

AS_ROOT = ["unshare", "--map-root-user", *two_nodes.IN_NAMESPACES]


@pytest.mark.nodes
def test_the_answers_are_those_of_one_machine(tmp_path):
    trial = [*AS_ROOT, "sh", "-c", "ip link add near type veth peer name far && ip link add nodes type bridge"]
    if not shutil.which("unshare") or subprocess.run(trial).returncode:
        pytest.skip("this system makes no network namespaces for its users")
    model = write_model(tmp_path / "model", max_position_embeddings=8000)
    lines = [request(f"r{at}", f"text {at}", temperature=1, max_tokens=200, ignore_eos=True) for at in range(400)]
    write_lines(tmp_path / "in.jsonl", lines)
    subprocess.run(command("batch", tmp_path / "in.jsonl", "--out", tmp_path / "here.jsonl", "-m", model), check=True)
    subprocess.run([*AS_ROOT, sys.executable, two_nodes.__file__, tmp_path, model], check=True, timeout=500)
    batch, server = json.loads((tmp_path / "report.json").read_text()).values()
    assert (batch["status"], batch["workers"], batch["results"] < len(lines)) == (0, 2, True)
    assert answers_in(tmp_path / "on_ray.jsonl") == answers_in(tmp_path / "here.jsonl")
    assert server["text"] == LLM(model).generate(server["prompt"], 6000, 1, 3, ignore_eos=True).text
