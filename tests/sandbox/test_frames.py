import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cellbus.sandbox import ProtocolError
from cellbus.sandbox._child.wire import Unpacker, pack
from cellbus.sandbox._frames import Ask, Done, Ready, validate

from support import cell, exists, value

words = st.sampled_from(["$bytes", "$float", "$dict", "ask", "done", "ready", "ok"]) | st.text(
    max_size=5
)
data = st.recursive(
    st.none() | st.booleans() | st.integers() | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
    max_leaves=8,
)


def frames_in(stream, cuts):
    unpacker, start = Unpacker(10_000), 0
    for end in [*sorted(cuts), len(stream)]:
        unpacker.feed(stream[start:end])
        start = max(start, end)
        yield from iter(unpacker.take, None)


@given(
    st.lists(st.dictionaries(words, data, max_size=3), max_size=4), st.lists(st.integers(0, 200))
)
def test_frames_come_out_whole_however_the_stream_is_cut(frames, cuts):
    assert list(frames_in(b"".join(map(pack, frames)), cuts)) == frames


@given(
    st.binary(max_size=40) | data.map(lambda each: json.dumps(each).encode()), st.integers(-2, 2)
)
def test_any_bytes_give_objects_or_a_value_error(body, error_in_length):
    stream = max(len(body) + error_in_length, 0).to_bytes(4) + body
    with contextlib.suppress(ValueError):
        assert all(type(frame) is dict for frame in frames_in(stream, []))


GOOD = [
    {"type": "ready", "after": 0, "lost": []},
    {"type": "ask", "id": 1, "op": "now", "data": None, "alone": True},
    {
        "type": "done",
        "cell": 1,
        "status": "ok",
        "changed": [],
        "value": 1,
        "files": {},
        "error": "",
    },
]


@given(st.sampled_from(GOOD), st.data(), data)
def test_any_object_is_a_valid_frame_or_a_protocol_error(good, draw, junk):
    assert validate(dict(good)).type == good["type"]
    with contextlib.suppress(ProtocolError):
        frame = validate(good | {draw.draw(st.sampled_from([*good, "extra"])): junk})
        assert type(frame) in (Ready, Ask, Done) and not hasattr(frame, "extra")


@pytest.mark.anyio
@pytest.mark.parametrize(
    "sent",
    [
        b"\xff\xff\xff\xff",
        b"\0\0\0\3abc",
        (20_000).to_bytes(4) + b"[" * 20_000,
        pack(GOOD[0]),
        pack(GOOD[2] | {"cell": 99}),
        pack(GOOD[2] | {"cell": 2, "value": {"$dict": [1]}}),
        pack(GOOD[2] | {"cell": 2, "changed": ["\ud800"]}),
        pack(GOOD[1] | {"op": "open_the_door"}),
        pack(GOOD[1] | {"op": "batch", "data": {"op": "tool", "items": 3}, "alone": False}),
    ],
    ids=range(9),
)
async def test_a_bad_frame_ends_its_session_and_harms_nothing_else(run, sent):
    await value(run, "x = 1", session="other")
    pid = await value(run, "import os, time; os.getpid()")
    code = (
        "os.write(tool_call.__self__._ask.__self__.channel.descriptors[0], context); time.sleep(60)"
    )
    result = await cell(run, code, context=sent)
    assert (result.status, result.state) == ("crashed", "lost")
    assert "The worker sent" in result.error
    assert not exists(pid)
    assert await value(run, "x", session="other") == await value(run, "1") == 1
