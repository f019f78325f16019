"""Many tenants' draft tables, in bounded memory and off the engine's thread."""

import gc
import threading

import pytest
from support.models import load
from support.runners import answers, jobs_for, runner_for
from support.servers import until

from forerun.drafting.auto import AutoDrafter
from forerun.drafting.tables.file import TableFile
from forerun.drafting.tables.store import stored_tables
from forerun.runtime.tenants import MAX_TABLES

TENANTS = [f"{number:016x}" for number in range(MAX_TABLES + 4)]


@pytest.fixture
def model(tiny):
    return load(tiny, threads=1)


def tables_in_memory():
    gc.collect()
    return sum(type(one) is AutoDrafter and one.has_table for one in gc.get_objects())


def ask(runner, model, tenant):
    return answers(runner, jobs_for(model, "one", tenant=tenant, max_tokens=60, ignore_eos=True))[0]


def test_a_table_that_makes_room_is_stored_and_comes_back(model, monkeypatch):
    before, threads, runner = tables_in_memory(), set(), runner_for(model, threaded=True, tree_nodes=6, learn=True)
    for name in "read", "write":

        def watched(*arguments, original=getattr(TableFile, name)):  # noqa: B008
            threads.add(threading.current_thread().name)
            return original(*arguments)

        monkeypatch.setattr(TableFile, name, watched)
    cold = {ask(runner, model, tenant).stats.steps for tenant in TENANTS}
    assert len(cold) == 1  # none learned from another
    assert tables_in_memory() - before <= MAX_TABLES
    assert ask(runner, model, TENANTS[0]).stats.steps < 0.7 * cold.pop()
    assert "engine" not in threads
    runner.close()
    assert len(stored_tables()) == len(TENANTS)


def test_tenants_past_the_limit_draft_without_a_table_while_all_are_in_use(model):
    before, runner = tables_in_memory(), runner_for(model, tree_nodes=4)
    jobs = [job for tenant in TENANTS for job in jobs_for(model, "ab" * 20, tenant=tenant, ignore_eos=True)]
    for job in jobs:
        runner.submit([job], lambda events: None)
    while not all(job.request.answer for job in jobs):
        runner.step()
    assert tables_in_memory() - before <= MAX_TABLES
    while runner.busy:
        runner.step()
    assert len({tuple(job.request.tokens) for job in jobs}) == 1
    assert all(job.request.stats.tokens_per_step > 1.1 for job in jobs)


def test_an_idle_runner_saves(model, monkeypatch):
    for module in "tenants", "threaded":
        monkeypatch.setattr(f"forerun.runtime.{module}.SAVE_SECONDS", 1)
    monkeypatch.setattr("forerun.runtime.tenants._SAVING_SHARE", 1)
    runner = runner_for(model, threaded=True, tree_nodes=6, learn=True)
    for tenant in TENANTS[:2]:  # the second ends too soon after the first save for another
        ask(runner, model, tenant)
        until(lambda tenant=tenant: any(f"key-{tenant}." in path.name for path in stored_tables()))
    runner.close()
