import threading

import pytest
import tiktoken

from addenda.context._state import Assign
from addenda.context._window import Meter, Vocabulary
from addenda.events import MessageAdded, Place, ReplyReceived
from addenda.models import Message, Reply, Usage
from addenda.renderers import render_delta
from addenda.renderers._dialects._statements import render_section
from addenda.renderers._instructions import render_system


@pytest.fixture
def real(outside_data, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(outside_data("tiktoken")))
    vocabulary = Vocabulary()
    vocabulary.load(download=False)
    assert vocabulary.wait(60)
    return vocabulary


def said(text):
    return MessageAdded(Message("user", Place(1), text))


@pytest.mark.slow
def test_the_real_vocabulary_takes_any_text(real):
    assert real.count("hello world") == 2
    assert real.count("<|endoftext|> \ud800") > 3
    assert real.count(" " * 2_000_000) > 1000


@pytest.mark.parametrize("actions", ["native", "fenced"])
def test_the_system_prompt_is_at_most_900_tokens(real, actions):
    system = render_system(actions, "", "", 2)
    assert real.count(system.text + (system.tool_description or "")) <= 900


def test_a_step_that_only_moves_utilization_costs_at_most_25_tokens(real):
    moved = [Assign(("utilization", "tokens"), 159_388)]
    assert real.count(render_section(Place(12, 345), moved)) <= 25


@pytest.mark.parametrize("size", [1000, 10_000])
def test_a_sliding_window_costs_the_same_at_any_size(real, size):
    rows = [f"row {n}" for n in range(size + 1)]
    assert real.count(render_delta({"log": rows[:-1]}, {"log": rows[1:]})) <= 30


def test_loading_never_blocks_and_guesses_are_counted_again_once(monkeypatch):
    arrived, counted = threading.Event(), []

    class Slow:
        def encode_ordinary(self, text):
            counted.append(text)
            return text.split()

    monkeypatch.setattr(tiktoken, "get_encoding", lambda _: arrived.wait() and Slow())
    vocabulary = Vocabulary()
    vocabulary.load(download=True)
    meter = Meter(vocabulary)
    meter.add(said("one two three"))
    assert meter.utilization(None)["estimated"] is True
    arrived.set()
    vocabulary.wait(10)
    meter.add(said("four"))
    for _ in range(2):
        assert meter.utilization(1000) == {"tokens": 12, "limit": 1000, "fold_above": 800}
    assert sorted(counted) == ["four", "one two three"]


def test_a_vocabulary_that_fails_to_load_leaves_an_estimate(monkeypatch):
    monkeypatch.setattr(tiktoken, "get_encoding", lambda _: 1 / 0)
    vocabulary = Vocabulary()
    vocabulary.load(download=True)
    assert not vocabulary.wait(10)
    assert vocabulary.count("x" * 350) == 100


def test_nothing_is_downloaded_unless_allowed(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tiktoken, "get_encoding", asked.append)
    for mode, download in (("download", False), ("cached", True), ("off", True)):
        vocabulary = Vocabulary(mode)
        vocabulary.load(download=download)
        vocabulary.wait(10)
    assert not asked


def test_the_providers_count_replaces_ours():
    meter = Meter(Vocabulary("off"))
    meter.add(said("x" * 700))
    meter.add(ReplyReceived(Place(1, 1), Reply(usage=Usage(input=150)), 0))
    assert (meter.tokens, meter.estimated) == (150, False)
    meter.add(said("x" * 35))
    meter.add(ReplyReceived(Place(1, 2), Reply(), 0))
    assert (meter.tokens, meter.estimated) == (164, True)
