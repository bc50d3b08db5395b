"""What goes into a comparison, and the DataFrame that comes out."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from hdfa_plugins.experiments.results import Result, Unfinished, check_methods


def named(methods: Iterable[Any] | Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Each row's name, and its method: a bundled one's name, or a function of the user's."""
    if not isinstance(methods, Mapping):
        listed = [methods] if isinstance(methods, str) else list(methods)
        names = [m if isinstance(m, str) else getattr(m, "__name__", "own") for m in listed]
        if len(set(names)) < len(names):
            raise ValueError(f"Two methods have one name, in {names}. Give {{name: method}}.")
        methods = dict(zip(names, listed, strict=True))
    if (bundled := [str(m) for m in methods.values() if not callable(m)]) or not methods:
        check_methods(bundled, known)
    return dict(methods)


def tabled(run: Callable[[], Sequence[Result]]) -> pd.DataFrame:
    """If some methods fail, the others' results are worth keeping: a warning gives the causes."""
    try:
        results = run()
    except Unfinished as unfinished:
        warnings.warn(str(unfinished), stacklevel=3)
        results = unfinished.results
    rows = []
    for result in results:
        scores = {key: value for key, value in result.scores.items() if key != "settings"}
        spread = {f"{key}_sd": value for key, value in scores.pop("sd", {}).items()}
        rows.append(scores | {"seconds": result.seconds} | spread)
    return pd.DataFrame(rows, pd.Index([result.method for result in results], name="method"))
