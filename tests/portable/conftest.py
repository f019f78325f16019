"""These tests need only the base install, and pass on every system. Each wheel is tested with them."""

import pytest
from support.models import write_model

AWKWARD = "Zoë's files 日本"  # in no single code page of Windows


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / AWKWARD, "float16")  # ml_dtypes has changed how it rounds


@pytest.fixture(autouse=True)
def home(home, monkeypatch):
    monkeypatch.setenv("FORERUN_HOME", str(home / AWKWARD))
    return home / AWKWARD
