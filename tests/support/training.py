"""A model that heads can learn in seconds, and a trial of them whose outcome does not depend on the clock."""

import random
from contextlib import contextmanager
from functools import partial
from itertools import count
from unittest import mock

from support.models import write_model

from forerun.config import EngineConfig

_RANDOM = random.Random(0)
PROMPTS = ["".join(_RANDOM.choices("abcdefghijklmnop", k=6)) for _ in range(80)]


def write_learnable_model(folder):
    def sure_of_the_last_token_alone(tensors):
        tensors["lm_head.weight"] *= 8
        for layer in range(2):
            tensors[f"model.layers.{layer}.self_attn.o_proj.weight"].fill(0)

    return write_model(folder, edit=sure_of_the_last_token_alone)


@contextmanager
def steps_as_seconds():
    """Every step of a trial verifies four nodes and takes one second, so heads pay if they add tokens."""
    with (
        mock.patch("forerun.train.trial.EngineConfig", partial(EngineConfig, tree_nodes=4)),
        mock.patch("forerun.bench.race.perf_counter", count().__next__),
    ):
        yield
