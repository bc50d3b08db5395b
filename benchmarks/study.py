"""Choosing each method's settings on validation data, then comparing them over paired seeds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.finished import once
from benchmarks.pages import markdown, paired
from hdfa_plugins.experiments.results import Result


@dataclass(frozen=True)
class Choice:
    method: str
    lr: float
    options: dict[str, Any]

    def but(self, method: str, **options: Any) -> "Choice":
        return replace(self, method=method, options=self.options | options)

    def __str__(self) -> str:
        return ", ".join(f"{k} {v:g}" for k, v in ({"lr": self.lr} | self.options).items())


@dataclass
class Study:
    """`run(choice, seed, final)` scores test data if `final`. `name` identifies its data."""

    run: Callable[[Choice, int, bool], Result]
    name: str
    tuning_seed: int = 100
    measure: str = "accuracy"
    tried: list[list[str]] = field(default_factory=list)

    def scores(self, choice: Choice, seed: int, final: bool) -> dict[str, float]:
        key = choice, seed, final
        return once(key, partial(self.run, *key), self.name)

    def accuracy(self, choice: Choice, seed: int, final: bool) -> float:
        score = self.scores(choice, seed, final)[self.measure]
        print(f"{choice.method} ({choice}), seed {seed}: {score:.2f}", flush=True)
        return score

    def best(self, choices: Iterable[Choice]) -> Choice:
        scored = [(choice, self.accuracy(choice, self.tuning_seed, False)) for choice in choices]
        rows = [[c.method, str(c), f"{score:.2f}"] for c, score in scored]
        self.tried += [row for row in rows if row not in self.tried]
        return max(scored, key=lambda pair: pair[1])[0]

    def report(
        self, chosen: Mapping[str, Choice], comparisons: Iterable[tuple[str, str, str]], seeds: int
    ) -> list[str]:
        """Paragraphs of a page. A comparison is a title and two names of `chosen`."""
        runs = [[self.accuracy(c, seed, True) for c in chosen.values()] for seed in range(seeds)]
        scores = dict(zip(chosen, np.array(runs).T, strict=True))
        means = [
            [name, str(chosen[name]), f"{own.mean():.2f} ± {own.std(ddof=1):.2f}"]
            for name, own in scores.items()
        ]
        gains = [[part, f"{a} − {b}", paired(scores[a] - scores[b])] for part, a, b in comparisons]
        return [
            markdown(["Method", "Settings", f"Accuracy, mean ± SD of {seeds} seeds"], means),
            markdown(["Part", "Comparison", "Paired difference, 95% interval"], gains),
            self.settings_tried(),
        ]

    def settings_tried(self) -> str:
        if not self.tried:
            return "`--tune` chooses the settings again on validation data, and lists all it tries."
        heading = ["Method", "Settings", "Validation, one seed"]
        return f"### Every setting tried\n\n{markdown(heading, self.tried)}"
