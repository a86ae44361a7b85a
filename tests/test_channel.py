import contextlib
import math

import pytest

from outpace.probe import channel
from outpace.run.listener import Listener
from outpace.verify.evidence import unpack


def events_from(listener, token):
    with contextlib.closing(channel.Channel({"address": listener.address, "token": token})) as link:
        link.send("update", values=channel.pack([1.5, math.inf]))
    events = []
    while {"event": "closed"} not in events:
        events += [event for _, event in listener.poll(5)]
    return events[:-1]


@pytest.mark.parametrize("folder", ["short", "long" * 30])
def test_only_a_sender_with_the_token_is_heard(tmp_path, folder):
    (tmp_path / folder).mkdir()
    with contextlib.closing(Listener(tmp_path / folder)) as listener:
        assert events_from(listener, "a guess") == []
        (event,) = events_from(listener, listener.token)
        assert unpack(event["values"]).tolist() == [1.5, math.inf]


def test_the_first_poll_hears_a_process_that_connected_and_ended(tmp_path):
    with contextlib.closing(Listener(tmp_path)) as listener:
        link = channel.Channel({"address": listener.address, "token": listener.token})
        link.send("note")
        link.close()
        assert [event for _, event in listener.poll(0)] == [{"event": "note"}]
