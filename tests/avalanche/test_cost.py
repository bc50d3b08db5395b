"""What the plugin's cost rests on, counted and not timed."""

from unittest.mock import patch

import pytest

from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.core import statistics
from tests.avalanche.support import classic, mlp, naive


def test_an_experience_finds_each_networks_principal_axes_once():
    strategy, stream = naive(mlp(), HDFAPlugin()), classic().train_stream
    strategy.train(stream[0])
    with patch.object(statistics, "principal_axes", wraps=statistics.principal_axes) as solver:
        strategy.train(stream[1])
    assert solver.call_count == 2


def test_too_many_classes_are_refused_before_the_experience_trains(monkeypatch):
    monkeypatch.setattr("hdfa_plugins._support.messages.MOST_CLASSES", 7)
    strategy, stream = naive(mlp(), HDFAPlugin()), classic().train_stream
    strategy.train(stream[0])
    steps = strategy.clock.train_iterations
    with pytest.raises(ValueError, match="8 classes, and the limit is 7"):
        strategy.train(stream[1])
    assert strategy.clock.train_iterations == steps
