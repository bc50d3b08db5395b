"""Every script that writes a result page, cheapest first."""

from typing import NamedTuple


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


SCRIPTS = (
    Script("cost.counts", 1, takes_data=False),
    Script("classifier.removal", 1),
    Script("elsewhere.reverse_mapping", 1, takes_data=False),
    Script("gain.closed_forms", 1),
    Script("episodes.zeroshot", 2),
    Script("cost.speed", 2, takes_data=False),
    Script("episodes.fewshot", 2),
    Script("episodes.openset", 2),
    Script("elsewhere.graphs", 2, ("graphs_cora",)),
    Script("gain.recovery", 2, takes_data=False),
    Script("classifier.suite", 2),
    Script("episodes.domains", 3),
    Script("incremental.strategies", 3),
    Script("incremental.baseline_settings", 4),
    Script("classifier.backbones", 6),
    Script("episodes.any_support", 6),
    Script("cost.plugin_cost", 8, takes_data=False),
    Script("episodes.transductive", 8),
    Script("classifier.few_samples", 8, ("few_samples", "unknown")),
    Script("cost.scaling", 9),
    Script("incremental.pretrained", 10),
    Script("episodes.layers", 15, ("episode_layers",)),
    Script("episodes.omniglot", 17),
    Script("gain.curvature", 19),
    Script("classifier.own_features", 25),
    Script("incremental.layers", 30),
    Script("gain.ablation", 35),
    Script("incremental.against_freezing", 35),
    Script("elsewhere.classification", 43),
    Script("incremental.moving_network", 50),
    Script("incremental.lora", 60),
    Script("gain.parts", 70),
    Script("incremental.cil", 90),
    Script("incremental.recipes", 300),
    Script("published.overview", 750, ("published",)),
)
