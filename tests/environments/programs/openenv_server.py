"""OpenEnv servers for the tests: `openenv_server.py FOLDER PORT`, with one at each path."""

import asyncio
import os
import signal
import sys
from pathlib import Path
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)

FOLDER = Path(sys.argv[1])


class Say(Action):
    message: str


class Heard(Observation):
    text: str


class Counter(Environment):
    """Counts its steps, and pays for each letter. The third step is the last."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state, place = State(), ""

    def reset(self, seed=None, episode_id=None, topic="nothing", level=0):
        if topic == "broken":
            raise KeyError("no such topic")
        self.steps = 0
        return Heard(text=f"Task {seed} on {topic}, level {level}.", metadata={"secret": "x"})

    async def step_async(self, action):
        if action.message.startswith("SIG") and not (FOLDER / "struck").exists():
            (FOLDER / "struck").touch()
            os.kill(os.getpid(), getattr(signal, action.message))
        if action.message == "raise":
            raise ValueError("not a move")
        await asyncio.sleep({"hang": 1000, "slow": 0.1}.get(action.message, 0))
        return self.step(action)

    def step(self, action):
        self.steps += 1
        reward = len(action.message) / 10
        done, notes = self.steps == 3, {"steps": self.steps, "place": self.place}
        return Heard(text=f"Step {self.steps}.", reward=reward, done=done, metadata=notes)


class Move(Action):
    """Walks along the line."""

    direction: Literal["left", "right"]
    steps: int = 1


class Place(Observation):
    position: int
    goal: int = 3


class Line(Environment):
    state = State()

    def reset(self, **settings):
        self.position = 0
        return Place(position=0)

    def step(self, action):
        self.position += action.steps * (1 if action.direction == "right" else -1)
        arrived = self.position == 3
        return Place(position=self.position, reward=arrived or None, done=arrived)


class Shop(MCPEnvironment):
    state = State()

    def __init__(self):
        tools, self.basket = FastMCP("shop"), []

        @tools.tool
        def buy(item: str) -> str:
            """Puts an item in the basket."""
            if item == "moon":
                raise ValueError("sold out")
            self.basket.append(item)
            return f"You have {len(self.basket)}."

        super().__init__(tools)

    def reset(self, **settings):
        return Observation(metadata={"message": "Buy two things."})

    async def step_async(self, action, **settings):
        seen = await super().step_async(action, **settings)
        seen.done = len(self.basket) == 2
        seen.reward = float(seen.done)
        return seen

    def _step_impl(self, action, **settings):
        raise ValueError("only tools")


app = FastAPI()
for path, sessions in {"one": 1, "other": 1, "many": 1024}.items():
    kind = type("Counter", (Counter,), {"place": path})
    app.mount(f"/{path}", create_fastapi_app(kind, Say, Heard, max_concurrent_envs=sessions))
app.mount("/line", create_fastapi_app(Line, Move, Place))
app.mount("/shop", create_fastapi_app(Shop, CallToolAction, CallToolObservation))
uvicorn.run(app, port=int(sys.argv[2]), log_level="critical")
