"""Range sets, timers, escapes and excerpts, against plain models of them."""

import os

from hypothesis import given
from hypothesis import strategies as st

from packhorse.model import text
from packhorse.model.protocol.excerpts import from_excerpt
from packhorse.model.ranges import RangeSet
from packhorse.model.timers import Timers

small = st.integers(-5, 40)


@given(st.lists(st.tuples(st.sampled_from(["add", "discard", "take"]), small, small)))
def test_a_range_set_behaves_as_a_set(steps):
    ranges, model = RangeSet(), set()
    for action, first, last in steps:
        if action == "take":
            taken = sorted(model)[: max(first, 0)]
            assert ranges.take(first) == taken
            model -= set(taken)
        else:
            getattr(ranges, action)(first, last)
            span = set(range(first, last + 1))
            model = model | span if action == "add" else model - span
        assert (list(ranges), len(ranges), first in ranges) == (sorted(model), len(model), first in model)
        assert len(ranges.spans()) == sum(number - 1 not in model for number in model)


@given(st.lists(st.tuples(st.integers(0, 5), st.none() | st.integers(0, 20)), max_size=300), st.integers(0, 20))
def test_timers_fire_once_at_their_latest_setting(steps, now):
    timers, model = Timers(), {}
    for key, when in steps:
        model[key] = when
        timers.cancel(key) if when is None else timers.set(key, when)
    fired = list(timers.pop_due(now))
    assert sorted(fired) == sorted(key for key, when in model.items() if when is not None and when <= now)
    assert [model[key] for key in fired] == sorted(model[key] for key in fired)


@given(st.lists(st.binary(max_size=4) | st.just("\U0010ff80é".encode())).map(b"".join))
def test_any_bytes_survive_as_valid_unicode(data):
    escaped = text.from_bytes(data)
    assert escaped.encode().decode() == escaped
    assert text.to_bytes(escaped) == os.fsencode(text.unescape(escaped)) == data


def test_an_excerpt_marks_exactly_what_is_missing():
    excerpt = b"a" * 2048 + b"z" * 2048
    assert from_excerpt(excerpt, 4096) == excerpt
    assert from_excerpt(excerpt, 5096) == b"a" * 2048 + b"\n[... 1,000 bytes truncated ...]\n" + b"z" * 2048
    assert from_excerpt(excerpt, 5096, 3000) == b"\n[... 48 bytes truncated ...]\n" + b"z" * 2048
    assert from_excerpt(excerpt, 5096, 5090) == b"zzzzzz"
    assert from_excerpt(excerpt, 5096, 5096) == b""
