"""Runs the Ray Serve application on loopback until standard input closes: local_cluster.py PORT NAME=VALUE..."""

import os
import sys
from unittest import mock

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the second means loopback

import ray
from ray import serve

from forerun.cluster import build

# Ray's dashboard process asks the clouds' metadata addresses where it runs, even with its statistics turned off.
with mock.patch("ray._private.node.Node.start_api_server", autospec=True):
    ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=100_000_000)


def impatient(*arguments, deployment=serve.deployment, **options):
    """By default Ray watches a load for a minute before it starts a replica."""
    if "autoscaling_config" in options:
        options["autoscaling_config"] |= {"upscale_delay_s": 1, "metrics_interval_s": 1, "look_back_period_s": 3}
    return deployment(*arguments, **options)


try:
    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
    with mock.patch.object(serve, "deployment", impatient):
        application = build(dict(argument.split("=") for argument in sys.argv[2:]))
    serve.run(application)
    print("ready", flush=True)
    for replica in sys.stdin:
        [name] = [actor for actor in ray.util.list_named_actors(True) if actor["name"].endswith(replica.strip())]
        ray.kill(ray.get_actor(**name))
    serve.shutdown()
finally:
    ray.shutdown()
