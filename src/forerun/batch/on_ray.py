"""The same answers from Ray Data. Only the machine that starts the batch needs its files."""

import logging
import pickle
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import islice
from typing import Any

import ray
import ray.data
from ray.exceptions import RayError

from forerun.batch.answering import Answerer
from forerun.batch.plan import Task
from forerun.config import ServerConfig
from forerun.errors import ForerunError, InputError

_ROUND_BYTES = 256 << 20  # of requests that are handed to Ray at a time. Each round loads the models anew


class _Worker:
    def __init__(self, config: ServerConfig) -> None:
        self._answerer = Answerer(config)

    async def __call__(self, block: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        tasks = [task for pickled in block["tasks"] for task in pickle.loads(pickled)]
        yield {"result": [result.decode() async for result in self._answerer.results(tasks)]}


def _round(tasks: Iterator[Task], at_once: int) -> list[dict[str, bytes]]:
    """A row has neighbours, which share their prefixes."""
    rows, size = [], 0
    while size < _ROUND_BYTES and (some := list(islice(tasks, at_once))):
        rows.append({"tasks": pickle.dumps(some)})
        size += len(rows[-1]["tasks"])
    return rows


def results_on_ray(
    tasks: Iterable[Task], config: ServerConfig, address: str, cpus: int, gpus: float
) -> Iterator[bytes]:
    """Each worker takes so many `cpus` and `gpus`, and there are as many as fit the cluster."""
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise ForerunError(f"no Ray cluster answers at {address}: {error}") from None
    try:
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        workers = sum(int(min(one.get("CPU", 0) // cpus, one.get("GPU", 0) // gpus if gpus else 1e9)) for one in nodes)
        if not workers:
            raise InputError(f"no node of the cluster has {cpus} CPUs and {gpus:g} GPUs; see --threads and --gpus")
        waiting = iter(tasks)
        while rows := _round(waiting, config.max_batch):
            answered = ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
                _Worker,
                fn_constructor_args=[config],
                batch_size=None,
                compute=ray.data.ActorPoolStrategy(size=min(workers, len(rows)), max_tasks_in_flight_per_actor=2),
                num_cpus=cpus,
                num_gpus=gpus,
                max_concurrency=2,  # so that its batch stays full while a row's last answers end
            )
            for block in answered.iter_batches(batch_size=None, prefetch_batches=0):
                yield from (result.encode() for result in block["result"])
    except RayError as error:
        raise ForerunError(f"the cluster has failed: {str(error).strip().splitlines()[-1]}") from None
    finally:
        ray.shutdown()
