"""The recipe's keys for servers and tasksets, as far as they need no package."""

import sys

import pytest

from tailrace.core.errors import InputError
from tailrace.core.recipe.agent import AgentConfig
from tailrace.core.recipe.loading import load_recipe
from tailrace.core.secrets import without_credentials, without_secrets
from tailrace.rollout.agents.loading import load_program

RECIPE = {"model": {"name": "m"}, "data": {"train": "arithmetic"}, "reward": {"fn": "exact"}}


@pytest.mark.parametrize(
    "address",
    [
        "https://me:SECRET@host/mcp",
        "https://:SECRET@host/mcp",
        "https://host/mcp?profile=a&api_key=SECRET&b=1",
        "https://host/s/SECRET0123456789abcdefghij/mcp",
        "GITHUB_TOKEN=SECRET npx server",
        "server --api-key SECRET --port 80",
        "server --password='SECRET'",
        "bridge https://host --header 'Authorization: Bearer SECRET'",
        "server postgresql://me:SECRET@host/db",
    ],
)
def test_a_credential_in_a_url_or_a_command_is_not_stored(address):
    stored = without_secrets(load_recipe(RECIPE, {"agent.mcp": [address]}))
    (shown,) = stored["agent"]["mcp"]
    assert "SECRET" not in shown and shown.startswith(address[:5])
    assert without_secrets(stored) == stored


@pytest.mark.parametrize(
    "address",
    [
        "http://localhost:8000/mcp?profile=a",
        "https://:${TOKEN}@0123456789abcdef0123456789-1.elb.example.com",
        "API_KEY=${API_KEY} npx -y @example/server-files --port 80 /data",
    ],
)
def test_an_address_without_a_credential_stays_readable(address):
    assert without_credentials(address) == address


def test_a_commands_files_are_found_beside_the_recipe(tmp_path):
    (tmp_path / "server.py").touch()
    recipe = load_recipe(RECIPE, {"agent.mcp": ["python server.py other.py"]}, cwd=tmp_path)
    assert recipe.agent.mcp == (f"python {tmp_path}/server.py other.py",)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"agent.openenv": "http://me:SECRET@host"}, r"write \$\{NAME\} for its credential"),
        ({"agent.verifiers": "a", "agent.mcp": ["b"]}, "agent.verifiers brings its own tools"),
        ({"agent.verifiers": "a", "agent.openenv": "b"}, "each run the episode"),
        ({"data.eval": "verifiers:split=test"}, "the tasks of agent.verifiers: set that"),
        ({"agent.mcp": ["b"], "agent.local_shell": True}, "local_shell has no effect"),
    ],
)
def test_keys_that_cannot_work_together_are_refused(keys, expected):
    with pytest.raises(InputError, match=expected):
        load_recipe(RECIPE, keys)


@pytest.mark.parametrize(("key", "value"), [("mcp", ("server",)), ("verifiers", "sums")])
def test_a_missing_package_names_its_extra(monkeypatch, key, value):
    monkeypatch.setitem(sys.modules, key, None)
    with pytest.raises(InputError, match=rf"^agent.{key} needs .*pip install '.*clone\[{key}\]'$"):
        load_program(AgentConfig(**{key: value}))
