"""The budget on simulated machines. No test here reads a clock."""

import random
from statistics import median

import pytest
from support.fakes import new_request

from forerun.core.budget import AdaptiveBudget
from forerun.core.costs import PassCosts
from forerun.core.protocols import Drafter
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


def simulate(cost, chances, steps=400, drafting=0.0, budget=None, speed=lambda step: 1, drafter=ChainDrafter):
    """The speed-up over plain decoding, and each step's tree sizes."""
    rng, budget = random.Random(0), budget or AdaptiveBudget()
    requests = [new_request([1] * 50) for _ in chances]
    tokens, seconds, sizes = 0, 0, []
    for step in range(steps):
        drafted = budget.draft(drafter(chances), requests, beside_prompt=False)
        trees = drafted or [Tree.root(0) for _ in chances]
        sizes.append([len(tree) for tree in trees])
        took = cost(sum(sizes[-1]))
        if drafted:
            noise = rng.lognormvariate(0, 0.08) * (5 if rng.random() < 0.02 else 1) * 0.02 / speed(step)
            budget.record(took * noise, drafting * noise)
        tokens += sum(sum(tree.reach) for tree in trees)
        seconds += took + (drafting if drafted else 0)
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


def test_useless_and_slow_drafting_is_rested():
    assert simulate(MACHINES["laptop"], [0.01], drafting=0.2)[0] > 0.97


def test_a_full_batch_checks_next_to_no_guesses():
    assert simulate(MACHINES["laptop"], [0.6] * 16)[0] > 0.98


def test_a_drafter_that_weighs_its_own_time_is_asked_at_every_step():
    class Refiner(ChainDrafter):
        refines = weighs_its_time = True
        asked = 0

        def refine(self, requests, nodes, floor, token_seconds):
            Refiner.asked += 1
            return self.propose(requests, nodes, floor)  # no better, which would rest any other

    simulate(MACHINES["laptop"], [0.6], drafting=0.01, drafter=Refiner)
    assert Refiner.asked > 395


def test_one_slow_refinement_does_not_stop_the_rough_trees(monkeypatch):
    class Refiner(ChainDrafter):
        refines = True

    clock = iter([0, 9, *[0] * 40])
    monkeypatch.setattr("forerun.core.budget.perf_counter", lambda: next(clock))
    budget, requests = AdaptiveBudget(), [new_request([1] * 50)]
    budget.draft(Refiner([0.7]), requests, beside_prompt=False)
    budget.record(1, 9)
    assert budget.draft(Refiner([0.7]), requests, beside_prompt=False)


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


@pytest.mark.parametrize("seed", range(4))
def test_no_timings_can_break_the_costs(seed):
    rng, costs = random.Random(seed), PassCosts()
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


@pytest.mark.parametrize(("refined_chance", "price", "used"), [(0.7, 0.1, True), (0.7, 0.6, False), (0.5, 0.1, False)])
def test_refining_is_kept_up_only_where_it_pays(monkeypatch, refined_chance, price, used):
    now, refined = [0.0], []
    monkeypatch.setattr("forerun.core.budget.perf_counter", lambda: now[0])

    class Refiner(ChainDrafter):
        refines = True

        def refine(self, requests, nodes, floor, token_seconds):
            now[0] += price
            refined.append(1)
            return ChainDrafter([refined_chance]).propose(requests, nodes, floor)

    budget, requests = AdaptiveBudget(), [new_request([1] * 50)]
    for _ in range(1000):
        start = now[0]
        (tree,) = budget.draft(Refiner([0.5]), requests, beside_prompt=False)
        budget.record(MACHINES["laptop"](len(tree)), now[0] - start)
    assert len(refined) == 1000 if used else 20 < len(refined) < 130


def test_refining_is_not_even_tried_once_rows_are_dear():
    budget, requests = AdaptiveBudget(), [new_request([1] * 50) for _ in range(16)]
    simulate(MACHINES["laptop"], [0.5] * 16, budget=budget)
    drafter = ChainDrafter([0.5] * 16)
    drafter.refines, drafter.refine = True, lambda *_: pytest.fail("it refined")
    assert any([budget.draft(drafter, requests, beside_prompt=False) for _ in range(20)])  # noqa: C419


def test_a_back_end_that_pads_pays_for_the_largest_tree_in_every_lane():
    def largest(**options):
        return median(map(max, simulate(MACHINES["laptop"], [0.9, 0.01, 0.01], budget=AdaptiveBudget(**options))[1]))

    budget, requests, sizes = AdaptiveBudget(padded=True), [new_request([1] * 50) for _ in range(3)], []
    for _ in range(300):
        sizes.append(max(map(len, budget.draft(ChainDrafter([0.9, 0.01, 0.01]), requests, beside_prompt=False))))
        budget.record(MACHINES["laptop"](3 * sizes[-1]), 0)
    assert median(sizes) == 2 < largest()


def test_a_networks_slow_first_step_rests_no_drafting(monkeypatch):
    class Reader(ChainDrafter):
        refines = weighs_its_time = True

    budget, requests, clock = AdaptiveBudget(), [new_request([1] * 50)], iter([0.0, 0.4, 1.0, 1.0])
    monkeypatch.setattr("forerun.core.budget.perf_counter", lambda: next(clock))
    budget.draft(Reader([0.4]), requests, beside_prompt=False)
    budget.record(0.05, 0.4)
    assert budget.draft(Reader([0.4]), requests, beside_prompt=False)
