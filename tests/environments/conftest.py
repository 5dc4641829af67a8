import pytest

from tests.environments.servers import Served
from tests.support.agents import make_chat_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def new_server(tmp_path):
    servers = []

    def start(name, **variables):
        servers.append(Served(name, tmp_path, **variables))
        return servers[-1].start()

    yield start
    for each in servers:
        each.close()
