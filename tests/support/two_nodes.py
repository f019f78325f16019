"""A Ray cluster of two nodes, each in a network namespace that reaches only the other.

Run as a program within `IN_NAMESPACES`: two_nodes.py FOLDER MODEL. It runs a batch and then the Serve application, and
kills the second node in the middle of each.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path
from unittest import mock

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from support.models import command
from support.servers import Endpoint, until

# With a namespace of processes too, so that none outlives the first.
IN_NAMESPACES = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
HEAD, PORT = "10.99.0.1", 8000
LONG = {"max_tokens": 6000, "seed": 3, "temperature": 1, "extra_body": {"ignore_eos": True}}


def shell(text):
    subprocess.run(["sh", "-ec", text], check=True)


def ray_start(address, *options):
    sizes = "--num-cpus=1", "--object-store-memory=100000000"
    return [
        *("env", f"NODE_ADDRESS={address}"),
        sys.executable,
        __file__,
        "start",
        "--block",
        "--disable-usage-stats",
        f"--node-ip-address={address}",
        *sizes,
        *options,
    ]


@contextlib.contextmanager
def second_node(address):
    """Yields the function that kills it, with all its processes and its link."""
    import ray

    link = f"until ip link set far up 2> /dev/null; do sleep 0.1; done; ip address add {address}/24 dev far"
    inside = ["sh", "-ec", f'ip link set lo up; {link}; exec "$@"', "-", *ray_start(address, f"--address={HEAD}:6379")]
    with subprocess.Popen([*IN_NAMESPACES, *inside]) as node:
        try:
            until(lambda: os.readlink(f"/proc/{node.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
            near = f"near{node.pid}"
            shell(f"ip link add {near} type veth peer name far netns {node.pid}; ip link set {near} master nodes up")
            until(lambda: any(one["Alive"] and one["NodeManagerAddress"] == address for one in ray.nodes()), 120)
            yield node.kill
        finally:
            node.kill()


def busy_workers():
    import ray

    return ray.cluster_resources()["CPU"] - ray.available_resources().get("CPU", 0)


def run_batch(folder, model):
    out = folder / "on_ray.jsonl"
    run = command("batch", folder / "in.jsonl", "--out", out, "-m", model, "--threads", 1, "--max-batch", 8)
    with second_node("10.99.0.2") as kill, subprocess.Popen([*run, "--ray", f"{HEAD}:6379"]) as batch:
        until(lambda: batch.poll() is not None or (out.exists() and out.read_bytes().count(b"\n") >= 64), 200)
        at_the_kill = {"workers": busy_workers(), "results": out.read_bytes().count(b"\n")}
        kill()
        return at_the_kill | {"status": batch.wait(200)}


def run_server(model):
    from ray import serve
    from ray.serve.context import _get_global_client

    from forerun.cluster import build

    with second_node("10.99.0.3") as kill:
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": PORT})
        serve.run(build({"model": model, "cpus": 1, "min_replicas": 2, "backend": "native"}))
        replicas = _get_global_client()._controller._all_running_replicas.remote()
        server = Endpoint(PORT)
        [far] = [
            one.replica_id.unique_id
            for own in sys.modules["ray"].get(replicas).values()
            for one in own
            if one.node_ip == "10.99.0.3" and one.replica_id.deployment_id.name == "replica"
        ]
        for number in range(40):  # until a conversation falls to the second node
            until(lambda: server.idle)
            stream = server.complete(f"go {number}", stream=True, **LONG)
            chunks = [next(stream) for _ in range(20)]
            if server.metric("forerun_queue", state="running", replica=far):
                kill()
                return {"prompt": f"go {number}", "text": "".join(one.choices[0].text for one in [*chunks, *stream])}
            stream.close()
    raise AssertionError("the second node's replica was never used")


def main(folder, model):
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/dev/shm", "RAY_AUTH_TOKEN": secrets.token_hex()}
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = (
        "0"  # or a process looks for its address by the way to a public one
    )
    # By default, Ray takes a minute to give a silent node up.
    os.environ |= {f"RAY_health_check_{name}_ms": "1000" for name in ("initial_delay", "period")}
    os.environ |= {"RAY_health_check_timeout_ms": "3000", "RAY_health_check_failure_threshold": "3"}
    shell("mount -t tmpfs memory /dev/shm; ip link set lo up")
    shell(f"ip link add nodes type bridge; ip address add {HEAD}/24 dev nodes; ip link set nodes up")
    head = subprocess.Popen(ray_start(HEAD, "--head", "--include-dashboard=false"))
    import ray

    until(lambda: Path("/dev/shm/ray/ray_current_cluster").exists() or head.poll() is not None, 120)
    assert head.poll() is None
    ray.init(f"{HEAD}:6379", log_to_driver=False)
    (folder / "report.json").write_text(json.dumps({"batch": run_batch(folder, model), "server": run_server(model)}))
    os._exit(0)  # the namespaces take the cluster with them


if __name__ == "__main__" and sys.argv[1] == "start":
    from ray.scripts.scripts import cli

    # Ray's dashboard process asks the clouds' metadata addresses where it runs, even with its statistics turned off.
    with (
        mock.patch("ray._private.node.Node.start_api_server", autospec=True),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
        mock.patch("ray._private.services.get_node_ip_address", return_value=os.environ["NODE_ADDRESS"]),
    ):
        cli()
elif __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
