"""A full disk, without a disk of its own."""

import resource
from contextlib import contextmanager

import pytest


@contextmanager
def full_disk(size):
    """No file of this process, or of one that it starts, can grow past `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with pytest.MonkeyPatch.context() as patch:  # Python would keep a .pyc that was cut short
            patch.setattr("sys.dont_write_bytecode", True)
            patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
