import asyncio
import socket

import pytest

from tailrace.core.processes import AsyncPipe, Pipe


@pytest.mark.parametrize("size", [0, 10, 3 << 20])
def test_the_blocking_end_and_the_asyncio_end_understand_each_other(size):
    async def echo():
        ours, theirs = socket.socketpair()
        parent, child = await AsyncPipe.open(ours, bytes), Pipe(theirs, bytes)
        assert not child.ready()
        parent.send(b"x" * size)
        answering = asyncio.to_thread(lambda: child.send(child.receive()))
        answer, _ = await asyncio.gather(parent.receive(), answering)
        child.close()
        with pytest.raises(EOFError):
            await parent.receive()
        parent.close()
        return answer

    assert asyncio.run(echo()) == b"x" * size


@pytest.mark.parametrize("sent", [b"", b"\0\0", b"\0\0\0\x09half"])
def test_an_end_even_within_a_message_is_an_eof(sent):
    ours, theirs = socket.socketpair()
    pipe = Pipe(ours, bytes)
    with theirs:
        theirs.sendall(sent)
    assert pipe.ready()
    with pytest.raises(EOFError):
        pipe.receive()
    pipe.close()
