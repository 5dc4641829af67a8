"""Colocation: whether a policy's trainer or its engines have the GPUs that they share.

The trainer has them first, to load the model. From then on the engines have them, until an order
for the trainer needs them: a step's last lease, a checkpoint or an export. That order is held back
while the engines go to sleep. When the trainer is idle again and has staged its weights, it sleeps
and they wake. The ledger knows nothing of this: to it, the engines are only slow for a while.
"""

from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Peer
from tailrace.dataflow.engine_pool import EnginePool, Post

TRAINER = Peer("trainer")


class Turns:
    """Hands the GPUs back and forth, so that the two sides never hold memory at the same time.

    Engines that were added or have joined have other GPUs, and never sleep.
    """

    def __init__(self, pool: EnginePool, post: Post) -> None:
        self._pool, self._membership, self._post = pool, pool.membership, post
        self.is_trainers = True
        self._is_ending = False
        """Whether the side whose turn it is has been told to sleep."""
        self._held: list[m.Message] = []
        self._awake: set[Peer] = set()
        self._asleep: set[Peer] = set()

    @property
    def trainer_has_gpus(self) -> bool:
        return self.is_trainers and not self._is_ending

    @property
    def is_changing(self) -> bool:
        return self._is_ending or bool(self._held)

    def is_asleep(self, engine: int) -> bool:
        return self._membership.address("rollout", engine) in self._asleep

    @property
    def starting(self) -> list[int]:
        """The engines that are taking the GPUs, and obey no order yet."""
        awake = (each.number for each in self._current(self._awake))
        return sorted(number for number in awake if number not in self._pool.versions.engines)

    @property
    def is_settled(self) -> bool:
        """Whether the engines could sleep: none is starting, being updated or evaluating."""
        versions, staged = self._pool.versions, self._pool.staged
        behind = staged and any(e.serving != staged.version for e in versions.engines.values())
        return not (self.starting or behind or versions.due or versions.moving is not None)

    @property
    def can_send(self) -> bool:
        """False while the staged version is for a sleeping engine, which could not take it."""
        engines, staged = self._pool.versions.engines, self._pool.staged
        sleeping = (each for number, each in engines.items() if self.is_asleep(number))
        return not staged or all(each.serving == staged.version for each in sleeping)

    def order(self, message: m.Message) -> None:
        """Passes an order to the trainer. One that needs the GPUs waits for them."""
        if self.trainer_has_gpus or not (self._held or m.needs_device(message)):
            self._post(TRAINER, message)
        else:
            self._held.append(message)

    @m.handles(m.Asleep)
    def _fell_asleep(self, peer: Peer, message: m.Asleep, now: float) -> None:
        if peer.role == "trainer":
            self.is_trainers = self._is_ending = False
        elif peer.number >= self._membership.own_engines:
            self._post(peer, m.Wake(0))
        else:
            self._awake.discard(peer)
            self._asleep.add(peer)

    def advance(self, trainer_is_done: bool, is_stopping: bool) -> None:
        """Takes the next step of a handover, if one is due."""
        self._awake, self._asleep = self._current(self._awake), self._current(self._asleep)
        if self.is_trainers:
            if trainer_is_done and not (self._is_ending or is_stopping):
                self._is_ending = True
                self._post(TRAINER, m.Sleep())
            return
        if self._held and not self._is_ending and (is_stopping or self.is_settled):
            self._is_ending = True
            for peer in sorted(self._awake):
                self._post(peer, m.Sleep())
        if self._is_ending and not self._awake:
            self.is_trainers, self._is_ending, held, self._held = True, False, self._held, []
            for message in held:
                self._post(TRAINER, message)
        elif not (self._is_ending or is_stopping):
            assert self._pool.staged
            for peer in sorted(self._asleep):
                self._post(peer, m.Wake(self._pool.staged.version))
            self._awake, self._asleep = self._awake | self._asleep, set()

    def _current(self, peers: set[Peer]) -> set[Peer]:
        return set(filter(self._membership.knows, peers))
