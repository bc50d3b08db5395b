"""The result pages, and the scripts that write their sections."""

from typing import NamedTuple

QUESTIONS = {
    "published": "How does it stand beside the published tables?",
    "layers": "What do a network's earlier layers gain?",
    "plugin": "What does the plugin gain with my model and strategy?",
    "cil": "How does the plugin compare with other methods, on fixed features?",
    "recipes": "How were the recipes and the baselines' settings chosen?",
    "episodes": "How well are episodes classified?",
    "supports": "What if my episodes are unusual?",
    "few_samples": "How well does the classifier learn scarce classes, and reject unknown inputs?",
    "suite": "Does the classifier serve data that it was not made for?",
    "ablation": "What does each mechanism of our default gain?",
    "parts": "What does each of the paper's ideas gain?",
    "elsewhere": "Do the two papers' other experiments repeat?",
    "speed": "What does it cost in time and memory?",
}


class Script(NamedTuple):
    module: str  # in this package
    page: str
    minutes: int  # on one core, roughly
    takes_data: bool = True

    @property
    def name(self) -> str:
        return f"benchmarks.{self.module}"

    @property
    def words(self) -> set[str]:
        """That choose it on the command line."""
        return {self.page, self.module.rpartition(".")[2]}


SCRIPTS = (
    Script("cost.counts", "speed", 1, takes_data=False),
    Script("elsewhere.reverse_mapping", "elsewhere", 1, takes_data=False),
    Script("gain.closed_forms", "parts", 1),
    Script("episodes.zeroshot", "episodes", 2),
    Script("cost.speed", "speed", 2, takes_data=False),
    Script("elsewhere.graphs", "elsewhere", 2),
    Script("gain.recovery", "elsewhere", 2, takes_data=False),
    Script("classifier.suite", "suite", 2),
    Script("episodes.fewshot", "episodes", 3),
    Script("episodes.domains", "supports", 3),
    Script("incremental.strategies", "plugin", 3),
    Script("incremental.baseline_settings", "recipes", 4),
    Script("episodes.any_support", "supports", 6),
    Script("cost.plugin_cost", "speed", 8, takes_data=False),
    Script("episodes.transductive", "supports", 8),
    Script("classifier.few_samples", "few_samples", 8),
    Script("cost.scaling", "speed", 9),
    Script("episodes.layers", "layers", 15),
    Script("episodes.omniglot", "episodes", 17),
    Script("gain.curvature", "parts", 19),
    Script("classifier.own_features", "suite", 25),
    Script("incremental.layers", "layers", 30),
    Script("gain.ablation", "ablation", 35),
    Script("incremental.against_freezing", "plugin", 35),
    Script("elsewhere.classification", "elsewhere", 43),
    Script("incremental.lora", "plugin", 60),
    Script("gain.parts", "parts", 70),
    Script("incremental.cil", "cil", 90),
    Script("incremental.recipes", "recipes", 300),
    Script("published.overview", "published", 750),
)
