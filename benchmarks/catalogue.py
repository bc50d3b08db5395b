"""Every script that writes a result page, cheapest first."""

import re
from typing import NamedTuple

from benchmarks import pages
from benchmarks.digest import digest


class Script(NamedTuple):
    module: str  # in this package
    minutes: int  # on one core, roughly
    pages: tuple[str, ...] = ()  # where they are not named after the module
    takes_data: bool = True

    @property
    def name(self) -> str:
        return f"benchmarks.{self.module}"

    @property
    def written(self) -> tuple[str, ...]:
        return self.pages or (self.module.rpartition(".")[2],)

    def stale_pages(self) -> list[str]:
        """Those that are missing, or that measured other code than today's."""
        paths = (pages.RESULTS / f"{name}.md" for name in self.written)
        texts = {path.stem: path.read_text("utf-8") if path.exists() else "" for path in paths}
        code = digest(self.name)
        return [
            name for name, text in texts.items() if code not in re.findall(r"Code: (\w+)", text)
        ]


SCRIPTS = (
    Script("cost.counts", 1, takes_data=False),
    Script("episodes.zeroshot", 1),
    Script("classifier.removal", 1),
    Script("elsewhere.reverse_mapping", 1, takes_data=False),
    Script("cost.speed", 3, takes_data=False),
    Script("cost.plugin_cost", 4, takes_data=False),
    Script("gain.closed_forms", 3),
    Script("episodes.fewshot", 4),
    Script("episodes.openset", 3),
    Script("cost.scaling", 6),
    Script("classifier.backbones", 6),
    Script("episodes.any_support", 6),
    Script("incremental.baseline_settings", 10),
    Script("incremental.strategies", 10),
    Script("episodes.transductive", 12),
    Script("elsewhere.graphs", 15, ("graphs_cora",)),
    Script("incremental.pretrained", 20),
    Script("gain.recovery", 20, takes_data=False),
    Script("gain.curvature", 25),
    Script("classifier.suite", 25),
    Script("classifier.few_samples", 25, ("few_samples", "unknown")),
    Script("episodes.omniglot", 30),
    Script("elsewhere.classification", 30),
    Script("classifier.own_features", 55),
    Script("incremental.moving_network", 80),
    Script("incremental.against_freezing", 80),
    Script("gain.parts", 120),
    Script("incremental.cil", 150),
    Script("published.overview", 750, ("published",)),
)
