import pytest
from support.chats import write_family
from support.models import REAL_MODEL, write_model
from support.scripted import scripted_command
from support.servers import serving


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """With trees of a fixed size, so that boundaries fall inside steps of several tokens on any machine."""
    with serving(tmp_path_factory.mktemp("real"), "--model", REAL_MODEL, "--tree-nodes", 6) as server:
        yield server


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """A tiny model whose answers can go on for minutes."""
    return write_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=200_000)


@pytest.fixture(scope="session")
def small(tmp_path_factory, roomy):
    with serving(tmp_path_factory.mktemp("small"), "--model", roomy, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="session")
def puppet(tmp_path_factory):
    """A scripted model on Qwen3's template, behind the keys ann and bob."""
    folder = tmp_path_factory.mktemp("puppet")
    options = "--model", write_family(folder / "model", "qwen3"), "--alias", "puppet", "--tree-nodes", 4
    with serving(folder, *options, "--api-key", "ann", "--api-key", "bob", key="ann", command=scripted_command) as one:
        yield one
