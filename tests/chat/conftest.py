import pytest
from support.chats import Chat, write_family


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    made = {}

    def chat(family, vocabulary="published"):
        if (family, vocabulary) not in made:
            folder = write_family(tmp_path_factory.mktemp("model"), family, vocabulary)
            made[family, vocabulary] = Chat(folder, {"think": False} if family == "minicpm5" else {})
        return made[family, vocabulary]

    return chat
