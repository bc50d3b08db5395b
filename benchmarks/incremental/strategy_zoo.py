"""Every Avalanche strategy that HDFAPlugin supports, built around one backbone and head."""

from typing import Any

from avalanche import training
from torch import nn

STRATEGIES = (
    "Naive", "Replay", "Cumulative", "JointTraining", "EWC", "SynapticIntelligence", "LwF", "AGEM",
    "GEM", "GDumb", "DER", "ER_ACE", "ER_AML", "MIR", "ICaRL",
)  # fmt: skip


def build(name: str, model: nn.Sequential, memory: int, experiences: int, **common: Any) -> Any:
    """`model` is a backbone and a head; `memory` is the number of exemplars in all."""
    batch, backbone = min(common["train_mb_size"], memory // 4), model[:-1]
    if name == "ICaRL":
        return training.ICaRL(
            feature_extractor=backbone,
            classifier=model[-1],
            memory_size=memory,
            buffer_transform=None,
            fixed_memory=True,
            **common,
        )
    buffer = {"mem_size": memory, "batch_size_mem": batch}
    own: dict[str, dict[str, Any]] = {
        "Replay": {"mem_size": memory},
        "EWC": {"ewc_lambda": 1.0},
        "SynapticIntelligence": {"si_lambda": 0.01},
        "LwF": {"alpha": 1.0, "temperature": 2.0},
        "AGEM": {"patterns_per_exp": memory // experiences, "sample_size": batch},
        "GEM": {"patterns_per_exp": memory // experiences},
        "GDumb": {"mem_size": memory},
        "DER": buffer,
        "ER_ACE": buffer,
        "ER_AML": buffer | {"feature_extractor": backbone},
        "MIR": buffer | {"subsample": 2 * batch},
    }
    return getattr(training, name)(
        model=model, criterion=nn.CrossEntropyLoss(), **own.get(name, {}), **common
    )
