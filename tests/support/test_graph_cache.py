"""Which work is captured, under a recorder that stands in for CUDA's graphs."""

import warnings

import pytest
import torch
from torch.testing import assert_close

from hdfa_plugins._support import graph_cache
from hdfa_plugins._support.cuda_graphs import replayed
from tests.support import recorded_graphs


@pytest.fixture
def replays(monkeypatch):
    recorded_graphs.install(monkeypatch)
    found, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: found.append(replay(g)))
    yield found
    graph_cache._cache.cache_clear()


def call(size, times=1, function=torch.sin, name="work"):
    for x in torch.randn(times, size):
        assert_close(replayed(name, function, x), function(x))


def test_shapes_that_repeat_are_captured_and_those_that_keep_changing_are_not(replays):
    for size in list(range(1, 41)) * 5:
        call(size)
    assert not replays
    call(50, times=6)
    assert len(replays) == 3


def test_a_capture_that_fails_warns_once_and_gives_the_eager_result(replays):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (2, 3):
            call(size, 6, lambda x: x * float(x.sum()))
    assert len(caught) == 1 and "could not capture" in str(caught[0].message)
    assert not replays


def test_graphs_keep_to_their_memory_and_an_idle_one_gives_way(replays, monkeypatch):
    monkeypatch.setattr(graph_cache, "_MEMORY_SHARE", 1000 / 2**32)  # 250 numbers
    monkeypatch.setattr(graph_cache, "_IDLE_CALLS", 8)
    call(200, times=4)
    call(100, times=9)
    assert len(replays) == 1
    call(150, times=4)
    assert len(replays) == 2


def test_only_so_many_graphs_are_kept(replays, monkeypatch):
    monkeypatch.setattr(graph_cache, "_MOST_GRAPHS", 2)
    for size in (1, 2, 3):
        call(size, times=4)
    assert len(replays) == 2
