"""The kernels, the drafter and the thread pool by themselves, under sanitizers. Each program names what passed."""

import pytest
from support.kernel_checks import ASAN, CAN_SANITIZE, DIGEST, TSAN, check_kernels, run, without_random_addresses

from forerun import _native

pytestmark = [pytest.mark.cpp, pytest.mark.skipif(not CAN_SANITIZE, reason="needs Linux and cmake")]


@pytest.fixture(scope="module")
def asan_build(tmp_path_factory):
    return tmp_path_factory.mktemp("asan")


def test_the_sanitizers_find_nothing_in_the_kernels(asan_build):
    assert check_kernels(asan_build, ASAN) == (_native.instruction_sets(), DIGEST)


def test_the_drafter_grows_sound_trees_under_asan_and_ubsan(asan_build):
    assert run("draft_check", asan_build, ASAN) == ["recycled", "copied", "predicted", "heads"]


def test_the_thread_pool_has_no_race_under_tsan(tmp_path):
    assert run("pool_check", tmp_path, TSAN, without_random_addresses()) == ["loops", "wakes", "lifetimes", "model"]


def test_a_forked_child_has_all_its_workers(asan_build):
    """TSan does not support threads in the child of a process that has threads."""
    assert run("pool_check", asan_build, ASAN, arguments=["fork"]) == ["idle", "busy"]
