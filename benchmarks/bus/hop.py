"""The limit: one bare ZeroMQ hop, with a group in a frame and nothing kept or decided."""

import itertools
import struct

import zmq

from benchmarks.bus.workload import GROUP_SIZE, STEP_SIZE, Answers, rate_of

_REWARD = struct.Struct("f")


def _socket(kind):
    socket = zmq.Context().socket(kind)
    socket.hwm, socket.rcvtimeo = STEP_SIZE // GROUP_SIZE, 60_000
    return socket


def push(address, tokens):
    socket, answers = _socket(zmq.PUSH), Answers(tokens)
    socket.connect(address)
    for first in itertools.count(0, GROUP_SIZE):
        parts = []
        for number in range(first, first + GROUP_SIZE):
            ids, logprobs, reward = answers[number]
            parts += ids, logprobs, _REWARD.pack(reward)
        socket.send(b"".join(parts), copy=False)


def pull(address, tokens, seconds):
    socket, answers = _socket(zmq.PULL), Answers(tokens)
    socket.bind(address)
    layout = struct.Struct(f"{4 * tokens}s{4 * tokens}sf")

    def take_step(step):
        for first in range(step * STEP_SIZE, (step + 1) * STEP_SIZE, GROUP_SIZE):
            group = layout.iter_unpack(socket.recv(copy=False).buffer)
            for number, fields in enumerate(group, first):
                answers.check(number, *fields)

    return rate_of(take_step, seconds)
