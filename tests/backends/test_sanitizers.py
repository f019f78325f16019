"""The drafter and the thread pool by themselves, under sanitizers. Each program names the checks that passed."""

import pytest
from support import kernel_checks

pytestmark = pytest.mark.skipif(not kernel_checks.CAN_SANITIZE, reason="needs Linux and cmake")


def test_the_drafter_grows_sound_trees_under_asan_and_ubsan(checks_with_sanitizers):
    assert checks_with_sanitizers["draft"].result() == ["recycled", "copied", "predicted", "heads"]


def test_the_thread_pool_has_no_race_under_tsan(checks_with_sanitizers):
    assert checks_with_sanitizers["pool"].result() == ["loops", "wakes", "lifetimes", "model"]


def test_a_forked_child_has_all_its_workers(checks_with_sanitizers):
    assert checks_with_sanitizers["fork"].result() == ["idle", "busy"]
