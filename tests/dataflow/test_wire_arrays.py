import pytest

from tailrace.core.records import Segment
from tailrace.dataflow import messages as m
from tailrace.dataflow.wire import Codec, WireError


@pytest.mark.parametrize("arrays", [(b"12345", b"1234"), (b"1234", b"123")])
def test_a_segment_of_broken_numbers_is_refused_alone_and_in_a_batch(arrays):
    for message in (m.Append(0, 0, 0, 0, Segment(0, 0, *arrays)), m.Appends([(0,) * 6 + arrays])):
        with pytest.raises(WireError, match="4-byte numbers"):
            Codec().decode(Codec().encode(message))
