"""Class-incremental runs: every method on the same benchmark, from the same network."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate, product
from pathlib import Path
from typing import Any, Self

import dill
import torch
from torch import Tensor, nn

from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.messages import progress
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.experiments.fingerprints import fingerprint
from hdfa_plugins.experiments.incremental.methods import Method
from hdfa_plugins.experiments.incremental.protocol import Answers, Protocol, incremental_scores
from hdfa_plugins.experiments.incremental.setup import Anatomy, Setup, Training
from hdfa_plugins.experiments.results import Result, comparing, mean_of
from hdfa_plugins.experiments.training import mixed_precision
from hdfa_plugins.layers.search import Wanted


@dataclass
class Run:
    """The file is a pickle, as Avalanche's own checkpoints are, without the stream's `inputs`."""

    strategy: Any
    answers: list[Any] = field(default_factory=list)  # after each experience
    seconds: float = 0.0

    def save(self, path: Path, inputs: Tensor | None) -> None:
        device = self.strategy.device
        gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        with atomic_path(path) as scratch, scratch.open("wb") as file:
            pickler = dill.Pickler(file, byref=True)
            pickler.persistent_id = lambda value: "inputs" if value is inputs is not None else None
            pickler.dump((self, torch.get_rng_state(), gpu))

    @classmethod
    def load(cls, path: Path, inputs: Tensor | None) -> Self:
        """Also sets torch's generators to where they were."""
        with path.open("rb") as file:
            unpickler = dill.Unpickler(file)
            unpickler.persistent_load = lambda _: inputs
            run, cpu, gpu = unpickler.load()
        torch.set_rng_state(cpu)
        if gpu is not None:
            torch.cuda.set_rng_state(gpu, run.strategy.device)
        return run


@dataclass(frozen=True)
class Comparison:
    """`start` gives a seed's network, and the seconds that it has taken to train it already."""

    start: Callable[[int], tuple[nn.Module, float]]
    protocol: Protocol
    training: Training
    device: torch.device
    changes: dict[str, Any] = field(default_factory=dict)  # to HDFA's settings
    shots: int | None = None  # of each later class, which each seed draws anew
    head: str | None = None
    layers: Wanted = "auto"
    base_trained: bool = False  # whether the network has learned the first experience
    # A run goes on from its last experience, if it has a name here. Its file omits the `inputs`.
    checkpoints: Path | None = None
    inputs: Tensor | None = None

    def results(self, methods: Mapping[str, Method], seeds: range) -> list[Result]:
        with without_avalanche_warnings():
            starts = [self._prepare(seed) for seed in seeds]
            for method in methods.values():
                method.check(starts[0][0])

            def run(name: str) -> Result:
                return mean_of([self._run(name, methods[name], *start) for start in starts])

            with comparing(list(methods), run) as results:
                # Until all methods have finished, the finished ones keep their checkpoints too.
                if len(results) == len(methods):
                    for name, (setup, _) in product(methods, starts):
                        if checkpoint := self._checkpoint(name, setup):
                            checkpoint.unlink(missing_ok=True)
                return results

    def _prepare(self, seed: int) -> tuple[Setup, float]:
        (network, seconds), changes = self.start(seed), {"seed": seed, **self.changes}
        protocol = self.protocol.with_shots(self.shots, seed)
        read = self.head, self.layers
        anatomy = cache(lambda: Anatomy.of(network, protocol.training[0], *read, self.device))
        setup = Setup(network, anatomy, protocol, self.training, changes, self.device, *read)
        return setup, seconds

    def _checkpoint(self, name: str, setup: Setup) -> Path | None:
        if self.checkpoints is None:
            return None
        key = fingerprint(name, setup.changes, self.shots, self.layers)
        return self.checkpoints.with_name(f"{self.checkpoints.name}-{key}.pickle")

    def _run(self, name: str, method: Method, setup: Setup, base_seconds: float) -> Result:
        seed, device, checkpoint = setup.changes["seed"], self.device, self._checkpoint(name, setup)
        protocol, arrivals = method.protocol(setup), setup.protocol.arrivals()
        with seeded(seed, device):
            if checkpoint and checkpoint.exists():
                run = Run.load(checkpoint, self.inputs)
            else:
                run = Run(method.strategy(replace(setup, network=method.network(setup))))
                run.strategy.plugins.append(Answers())
            strategy, start = run.strategy, time.perf_counter() - run.seconds
            mixed = self.training.bundled_images and method.allows_autocast
            # Bundled images are on the device already, where nothing can be pinned.
            loading = {"pin_memory": False} if self.training.bundled_images else {}
            for index in progress(range(len(run.answers), len(arrivals)), name):
                epochs = method.epochs(setup, strategy, index)
                strategy.train_epochs = 0 if self.base_trained and not index else epochs
                with mixed_precision(device) if mixed else full_precision(device):
                    strategy.train(protocol.training[index], **loading)
                tests = protocol.tests_after(index)
                with full_precision(device):
                    strategy.eval(list(tests.values()), **loading)
                seen = [k for ids in arrivals[: index + 1] for k in ids]
                run.answers.append(strategy.plugins[-1].take(seen, tests))
                run.seconds = time.perf_counter() - start
                if checkpoint:
                    run.save(checkpoint, self.inputs)
        paired = protocol.tests_each_experience()
        scores = incremental_scores(run.answers, arrivals, method.gives_probabilities, paired)
        sample = torch.as_tensor(protocol.training[0].dataset.eval()[0][0])
        size = (sample if self.inputs is None else self.inputs[0]).nbytes
        scores["bytes_per_class"] = method.bytes_per_class(setup, strategy, size)
        for plugin in strategy.plugins:
            scores |= {"settings": vars(plugin.settings)} if isinstance(plugin, HDFAPlugin) else {}
        classes = list(accumulate(map(len, arrivals)))
        scores |= {"base_seconds": base_seconds} if self.base_trained else {}
        return Result(name, run.seconds, scores, {"classes": classes})


@contextmanager
def without_avalanche_warnings() -> Iterator[None]:
    """Avalanche warns of its own deprecated calls, and resets the filters to do so."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    for warning in caught:
        if "HDFA" in str(warning.message):
            warnings.warn(warning.message, stacklevel=3)
