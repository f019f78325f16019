"""The gate, in a whole engine on simulated machines. No test here reads a clock."""

import random
import zlib
from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest
from support.fakes import VOCABULARY, FakeBackend, new_request, run_all

from forerun.core.budget import AdaptiveBudget
from forerun.core.engine import Engine
from forerun.core.gate import Account, Gate
from forerun.core.protocols import Drafter, TopK
from forerun.core.scheduler import Limits
from forerun.core.tree import Source, Tree
from forerun.drafting.auto import AutoDrafter
from forerun.drafting.drafter import Sources, TenantsDrafter
from forerun.drafting.network import DraftNetwork
from forerun.drafting.rounds import Rounds
from forerun.drafting.tables.starter import starter_table

# The seconds of a pass, by its rows.
MACHINES = {
    "dear rows": lambda rows: max(0.9 + 0.1 * rows, 0.3 * rows),
    "cheap rows": lambda rows: max(1, rows / 8),
    "accelerator": lambda rows: 1 + rows / 300,
}


class Machine(FakeBackend):
    def __init__(self, cost, memory=400):
        super().__init__(memory)
        self.cost, self.now, self._random = cost, 0.0, random.Random(0)

    def spend(self, seconds):
        self.now += seconds * self._random.lognormvariate(0, 0.05)

    def forward(self, work):
        self.spend(self.cost(sum(len(feed.tokens) for feed in work.feeds)))
        return super().forward(work)


@dataclass(eq=False)
class Network(DraftNetwork):
    """Right as often as its skill says, and always as sure. A pass takes its price, and so do eight rows."""

    machine: Machine
    skill: float
    price: float
    reads: bool = False  # whether it must read the text first
    name, source = "simulated", Source.DRAFT_MODEL

    def __post_init__(self):
        self.read, self.paths, self.rounds, self.catch_ups = {}, {}, [], 0

    def unread(self, request):
        return (len(request.tokens) - 1 - self.read.get(request, 0)) * self.reads

    def catch_up(self, request):
        self.catch_ups += 1
        self._read(request)

    def _read(self, request):
        self.machine.spend(self.price * self.unread(request) / 8)
        self.read[request] = len(request.tokens) - 1

    def rank(self, queries):
        tokens = []
        for request, parents, drafted in queries:
            self._read(request)
            for parent, token in zip(parents, drafted, strict=True):
                paths = self.paths[request] = [] if parent < 0 else self.paths[request]
                paths.append(list(request.tokens) if parent < 0 else [*paths[parent], token])
                draw = random.Random(zlib.crc32(bytes(paths[-1])))
                best = (
                    self.machine.logits(paths[-1]).argmax()
                    if draw.random() < self.skill
                    else draw.randrange(VOCABULARY)
                )
                tokens.append((best + np.arange(8)) % VOCABULARY)
        self.rounds.append(len(queries))
        self.machine.spend(self.price * (1 + len(tokens) / 8) + 3 * (len(self.rounds) == 1))  # cold at first
        return TopK(np.array(tokens, np.int32), np.tile(np.float32([0.7, *[0.03] * 7]), (len(tokens), 1)))


@pytest.fixture
def simulate(monkeypatch):
    def simulate(machine, network=None, *, batch=1, prompt=20, answer=150, tokens=3000, tenants=1, drafter=None):
        """Tokens a second, after the prompts."""
        for module in "core.engine", "drafting.rounds":
            monkeypatch.setattr(f"forerun.{module}.perf_counter", lambda: machine.now)
        gate, rng = Gate(), random.Random(1)
        rounds = network and Rounds(network, gate)
        sources = [Sources(AutoDrafter(VOCABULARY, table=False), rounds) for _ in range(tenants)]
        for one in sources:
            starter_table("", None).add_to(one.drafter.core)
        drafter = drafter or TenantsDrafter(lambda request: sources[request.tenant], sources[0].drafter)
        engine, done = Engine(machine, drafter, AdaptiveBudget(), gate, Limits()), []
        while len(done) * answer < tokens:
            prompts = ((rng.choices(range(VOCABULARY), k=prompt), index % tenants) for index in range(batch))
            done += run_all(engine, [new_request(text, max_tokens=answer, tenant=tenant) for text, tenant in prompts])
        assert not [request.error for request in done if request.error]
        return batch * sum(one.stats.decoded_tokens for one in done) / sum(one.stats.decode_seconds for one in done)

    return simulate


def gain(simulate, cost, skill, price, **load):
    """The speed with such a network, over that without it; and the network."""
    machine = Machine(MACHINES[cost])
    network = Network(machine, skill, price, reads=True)
    return simulate(machine, network, **load) / simulate(Machine(MACHINES[cost]), **load), network


@pytest.mark.parametrize(("machine", "least"), [("dear rows", 1.3), ("cheap rows", 1.6), ("accelerator", 1.4)])
def test_a_good_and_cheap_network_is_used(simulate, machine, least):
    assert gain(simulate, machine, 0.7, 0.02)[0] > least


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("skill", "price"), [(0, 0.02), (0, 0.3), (0.7, 1)], ids=["useless", "and slow", "too slow"])
def test_a_network_that_does_not_pay_costs_next_to_nothing_and_is_still_tried(simulate, machine, skill, price):
    speed, network = gain(simulate, machine, skill, price, tokens=4500)
    assert speed > 0.98
    assert len(network.rounds) > 2


def test_a_networks_time_is_not_held_against_the_other_drafting(simulate, monkeypatch):
    """Or a slow one would stop all drafting for a while. Here the rest takes no time."""
    charged, record = [], Gate.record

    def noted(gate, account, promise, size, tokens, seconds):
        charged.extend([seconds] * (size == 1))
        record(gate, account, promise, size, tokens, seconds)

    monkeypatch.setattr(Gate, "record", noted)
    machine = Machine(MACHINES["cheap rows"])
    simulate(machine, network := Network(machine, 0, 1), tokens=150)
    assert (bool(network.rounds), max(charged)) == (True, pytest.approx(0, abs=1e-6))


@pytest.mark.parametrize("batch", [4, 16])
def test_a_batch_that_has_taken_the_cheap_rows_loses_nothing(simulate, batch):
    assert gain(simulate, "dear rows", 0.7, 0.1, batch=batch, prompt=100, tokens=6000)[0] > 0.98


def test_a_long_prompt_is_read_for_long_answers_and_not_for_short_ones(simulate):
    short, network = gain(simulate, "dear rows", 0.7, 0.15, prompt=200, answer=12, tokens=1500)
    assert (short > 0.98, network.catch_ups == 0) == (True, True)
    long, network = gain(simulate, "dear rows", 0.7, 0.15, prompt=200, answer=190)
    assert (long > 1.1, network.catch_ups >= 16) == (True, True)


def test_a_network_is_left_out_where_copying_is_sure(simulate):
    machine = Machine(MACHINES["cheap rows"], memory=1)
    assert simulate(machine, network := Network(machine, 0.7, 0.3), answer=300) > 7
    assert len(network.rounds) * network.price < 0.01 * machine.now


def test_a_network_that_begins_to_pay_is_taken_up_again(simulate):
    machine = Machine(MACHINES["cheap rows"])
    network, steps, rank = Network(machine, 0.7, 3), count(), machine.top_k

    def top_k(logits, k):
        network.price = 3 if next(steps) < 500 else 0.02
        return rank(logits, k)

    machine.top_k = top_k
    assert simulate(machine, network, tokens=6000) > 1.3 * simulate(Machine(MACHINES["cheap rows"]))


def test_no_states_are_read_for_a_network_that_does_not_pay(simulate):
    machine, asked = Machine(MACHINES["cheap rows"]), []
    network = Network(machine, 0, 0.3)
    network.needs = lambda requests: asked.append(1)
    simulate(machine, network)
    assert 0 < len(asked) < 0.3 * len(machine.passes)


def test_a_network_runs_once_for_all_tenants(simulate):
    machine = Machine(MACHINES["accelerator"])
    simulate(machine, network := Network(machine, 0.7, 0.02), batch=4, tenants=4, tokens=600)
    assert network.rounds.count(4) > len(network.rounds) / 3


def test_useless_and_slow_drafting_is_left_out(simulate):
    class Slow(Drafter):
        def propose(self, requests, nodes, floor):
            machine.spend(0.2)
            return [Tree.root(request.tokens[-1]) for request in requests]

    machine = Machine(MACHINES["cheap rows"])
    assert simulate(machine, drafter=Slow()) > 0.99


def test_one_slow_run_does_not_shut_the_gate():
    gate, account = Gate(), Account(gain=0.3)
    for seconds in 90, 0.01, 0.01, 0.01, 90, 0.01:
        gate.record(account, 1, 1, 0.3, seconds)
        gate.record_step(1, 1)
        assert gate.admits(account, 1, 1)
