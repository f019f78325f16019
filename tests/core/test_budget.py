"""The budget on simulated machines. No test here reads a clock."""

import math
import random
from statistics import median

import numpy as np
import pytest
from support.fakes import new_request

from forerun.core.budget import AdaptiveBudget
from forerun.core.costs import PassCosts
from forerun.core.protocols import Drafter
from forerun.core.stepped_costs import SteppedCosts
from forerun.core.tree import Source, Tree

MACHINES = {
    "laptop": lambda rows: max(1, rows / 6),
    "accelerator": lambda rows: 1 + rows / 300,
    "starved": lambda rows: 0.1 + 0.9 * rows,
}


class ChainDrafter(Drafter):
    def __init__(self, chances):
        self.chances = chances

    def propose(self, requests, nodes, floor):
        trees = [Tree.root(0) for _ in requests]
        for tree, chance in zip(trees, self.chances, strict=True):
            while len(tree) < nodes and tree.reach[-1] * chance >= floor:
                tree.add(0, len(tree) - 1, tree.reach[-1] * chance, Source.COPIED)
        return trees


def simulate(cost, chances, steps=400, budget=None, speed=lambda step: 1, drafter=ChainDrafter):
    """The speed-up over plain decoding, and each step's tree sizes."""
    rng, budget = random.Random(0), budget or AdaptiveBudget()
    requests = [new_request([1] * 50) for _ in chances]
    tokens, seconds, sizes = 0, 0, []
    for step in range(steps):
        trees = budget.draft(drafter(chances), requests, beside_prompt=False)
        sizes.append([len(tree) for tree in trees])
        took = cost(sum(sizes[-1]))
        budget.record(took * rng.lognormvariate(0, 0.08) * (5 if rng.random() < 0.02 else 1) * 0.02 / speed(step))
        tokens += sum(sum(tree.reach) for tree in trees)
        seconds += took
    return tokens / seconds / (len(chances) / cost(len(chances))), sizes


def best_possible(cost, chance):
    return max((1 - chance**rows) / (1 - chance) / cost(rows) for rows in range(1, 129)) * cost(1)


@pytest.mark.parametrize("chance", [0.3, 0.7, 0.97])
@pytest.mark.parametrize("machine", MACHINES)
def test_the_size_comes_close_to_the_best_for_the_machine(machine, chance):
    assert simulate(MACHINES[machine], [chance])[0] > 0.94 * best_possible(MACHINES[machine], chance)


def test_a_drifting_clock_is_not_mistaken_for_a_change_of_shape():
    gained, _ = simulate(MACHINES["laptop"], [0.7], speed=lambda step: 1 + step // 40 % 2)
    assert gained > 0.9 * best_possible(MACHINES["laptop"], 0.7)


def test_the_size_follows_a_machine_that_changes():
    budget = AdaptiveBudget()
    simulate(MACHINES["starved"], [0.7], budget=budget)
    simulate(MACHINES["laptop"], [0.7], budget=budget, steps=1000)
    assert simulate(MACHINES["laptop"], [0.7], budget=budget)[0] > 0.9 * best_possible(MACHINES["laptop"], 0.7)


def measured_shape(machine):
    costs = PassCosts()
    simulate(MACHINES[machine], [0.7], steps=60, budget=AdaptiveBudget(costs))
    return costs.shape


@pytest.mark.parametrize("machine", MACHINES)
def test_known_costs_give_the_first_steps_the_right_size(machine):
    budget = AdaptiveBudget(PassCosts(measured_shape(machine)))
    assert simulate(MACHINES[machine], [0.7], steps=8, budget=budget)[0] > 0.94 * best_possible(MACHINES[machine], 0.7)


@pytest.mark.parametrize(("known", "machine"), [("starved", "laptop"), ("accelerator", "starved")])
def test_known_costs_that_no_longer_hold_are_corrected(known, machine):
    budget = AdaptiveBudget(PassCosts(measured_shape(known)))
    simulate(MACHINES[machine], [0.7], steps=100, budget=budget)
    assert simulate(MACHINES[machine], [0.7], budget=budget)[0] > 0.9 * best_possible(MACHINES[machine], 0.7)


@pytest.mark.parametrize("chance", [0.15, 0.3, 0.5, 0.7])
def test_rows_that_bring_new_experts_are_charged_from_the_first_step(chance):
    def cost(rows):
        return 0.3 + 2.8 * (1 - 0.75**rows**0.75) + 0.02 * (rows - 1)

    budget = AdaptiveBudget(PassCosts(weights_read=cost))
    assert simulate(cost, [chance], steps=8, budget=budget)[0] > 0.94 * best_possible(cost, chance)
    assert simulate(cost, [chance], budget=budget)[0] > 0.94 * best_possible(cost, chance)


def test_a_full_batch_checks_next_to_no_guesses():
    assert simulate(MACHINES["laptop"], [0.6] * 16)[0] > 0.98


def test_a_network_is_told_what_each_node_costs_in_tokens():
    class Priced(ChainDrafter):
        def run_networks(self, requests, nodes, floor, prices):
            told.append(prices)

    told = []
    speed_up, _ = simulate(MACHINES["laptop"], [0.8], drafter=Priced)
    assert median(prices[7] for prices in told[-100:]) == pytest.approx(speed_up / 6, rel=0.35)


def test_no_guess_delays_a_prompt():
    [tree] = AdaptiveBudget().draft(ChainDrafter([0.99]), [new_request([1])], beside_prompt=True)
    assert len(tree) == 1


def test_requests_compete_by_reach():
    _, sizes = simulate(MACHINES["laptop"], [0.05, 0.8])
    assert {hopeless for hopeless, _ in sizes[-100:]} == {1}
    assert 5 <= median(promising for _, promising in sizes[-100:]) <= 7


def test_a_batch_spends_its_guesses_on_the_request_that_it_waits_for():
    def sizes(together):
        budget, (ahead, behind) = AdaptiveBudget(), (new_request([1] * 50), new_request([1] * 50))
        simulate(MACHINES["laptop"], [0.7, 0.7], budget=budget)
        ahead.stats.decoded_tokens = 40
        if together:
            ahead.cohort = behind.cohort
        return [len(tree) for tree in budget.draft(ChainDrafter([0.7, 0.7]), [ahead, behind], beside_prompt=False)]

    (apart_ahead, apart_behind), (ahead, behind) = sizes(together=False), sizes(together=True)
    assert abs(apart_ahead - apart_behind) <= 1
    assert behind > ahead + 2


STEPPED = {
    "tiles of 16": lambda rows: 1 + 0.035 * (rows - 1) if rows <= 8 else 1.2 + 0.25 * math.ceil(rows / 16),
    "cheaper past 8": lambda rows: 1 + 0.22 * (rows - 1) if rows <= 8 else 2.2 * math.ceil(rows / 32),
    "a cliff after 8": lambda rows: 1 + 0.01 * rows if rows <= 8 else 3 + rows / 100,
    "flat to 32": lambda rows: 1 + (rows > 32) * 0.5 + (rows > 64) * 0.8 + rows / 1000,
    "no faster than a CPU": lambda rows: 0.2 + 0.8 * rows,
    "a dear second row": lambda rows: np.interp(rows, [1, 2, 4, 6, 8, 16, 256], [1, 2.4, 3.3, 5, 3.6, 5.7, 76]),
}


def bushy_reaches(chance, nodes):
    return [1.0, *(chance * node**-0.85 for node in range(1, nodes))]


class BushyDrafter(ChainDrafter):
    def propose(self, requests, nodes, floor):
        reaches = [reach for reach in bushy_reaches(self.chances[0], nodes) if reach >= floor]
        return [Tree([0] * len(reaches), [-1] + [0] * (len(reaches) - 1), reaches, [Source.RECYCLED] * len(reaches))]


@pytest.mark.parametrize("chance", [0.2, 0.45, 0.7])
@pytest.mark.parametrize("machine", STEPPED)
def test_a_curve_with_steps_is_learned(machine, chance):
    cost, costs = STEPPED[machine], SteppedCosts(on_gpu=machine != "a dear second row")
    best = max(tokens / cost(rows) for rows, tokens in enumerate(np.cumsum(bushy_reaches(chance, 97)), 1)) * cost(1)
    budget = AdaptiveBudget(costs, max_drafts=96)
    assert simulate(cost, [chance], steps=150, budget=budget, drafter=BushyDrafter)[0] > 0.85 * best
    gained, sizes = simulate(cost, [chance], steps=600, budget=budget, drafter=BushyDrafter)
    assert gained > max(0.94 * best, 0.98)
    assert max(sizes) <= [97]
    known = AdaptiveBudget(SteppedCosts(costs.shape), max_drafts=96)
    assert simulate(cost, [chance], steps=8, budget=known, drafter=BushyDrafter)[0] > 0.94 * best


@pytest.mark.parametrize("kind", [PassCosts, SteppedCosts])
@pytest.mark.parametrize("seed", range(4))
def test_no_timings_can_break_the_costs(seed, kind):
    rng, costs = random.Random(seed), kind()
    for _ in range(3000):
        requests, context = rng.choice([1, 1, 32]), rng.choice([10, 100_000])
        curve = costs.curve(requests, context, 20)
        assert 0 < curve[0] < curve[-1] < float("inf")
        costs.record(
            requests, context, requests + rng.choice([0, 5, 256]), rng.choice([0, 1, 1, 10 ** rng.uniform(-seed, seed)])
        )
    budget = AdaptiveBudget()
    budget._costs = costs
    simulate(MACHINES["laptop"], [0.7], budget=budget, steps=2000)
    assert simulate(MACHINES["laptop"], [0.7], budget=budget)[0] > 2


def test_a_back_end_that_pads_pays_for_the_largest_tree_in_every_lane():
    def largest(**options):
        return median(map(max, simulate(MACHINES["laptop"], [0.9, 0.01, 0.01], budget=AdaptiveBudget(**options))[1]))

    budget, requests, sizes = AdaptiveBudget(padded=True), [new_request([1] * 50) for _ in range(3)], []
    for _ in range(300):
        sizes.append(max(map(len, budget.draft(ChainDrafter([0.9, 0.01, 0.01]), requests, beside_prompt=False))))
        budget.record(MACHINES["laptop"](3 * sizes[-1]))
    assert median(sizes) == 2 < largest()


def test_a_kernel_that_is_compiled_at_its_first_use_is_not_taken_for_slow():
    class Compiling(AdaptiveBudget):
        def record(self, pass_seconds):
            kernel = min(self._step[2], 9)
            super().record(pass_seconds * (1 if kernel in compiled else 20))
            compiled.add(kernel)

    compiled, cost = set(), STEPPED["flat to 32"]
    gained, sizes = simulate(cost, [0.45], steps=100, budget=Compiling(SteppedCosts()), drafter=BushyDrafter)
    assert median(size for [size] in sizes) == 32
    assert gained > 0.85 * sum(bushy_reaches(0.45, 32))
