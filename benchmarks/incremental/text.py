"""A Hugging Face encoder learns Banking77 incrementally: the one-line plugin beside Replay."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from transformers import AutoModel, AutoTokenizer

from benchmarks.pages import RESULTS, markdown, spread, write_page
from benchmarks.shipped.sources import first_rows, read_texts
from hdfa_plugins import HDFA
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.experiments.incremental import without_avalanche_warnings

ENCODER, CLASSES, EXPERIENCES, TOKENS, EPOCHS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    77,
    7,
    24,
    2,
)


class Intents(nn.Module):
    """The mean of the encoder's tokens, then a linear head. Token 0 is padding."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(ENCODER, add_pooling_layer=False)
        self.encoder.embeddings.requires_grad_(False)
        self.head = nn.Linear(self.encoder.config.hidden_size, CLASSES)

    def features(self, ids: Tensor) -> Tensor:
        mask = (ids > 0).float()
        tokens = self.encoder(ids, attention_mask=mask).last_hidden_state
        return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.features(ids))


def read(path: Path, split: str, per_class: int) -> TensorDataset:
    texts, labels = read_texts(path, split)
    rows, tokenise = first_rows(labels, per_class), AutoTokenizer.from_pretrained(ENCODER)
    options = {"padding": "max_length", "truncation": True, "max_length": TOKENS}
    ids = tokenise([texts[row] for row in rows], return_tensors="pt", **options)["input_ids"]
    return TensorDataset(ids, labels[rows])


def run(method: str, train: TensorDataset, test: TensorDataset, seed: int, device: str) -> float:
    torch.manual_seed(seed)
    model, (x, y) = Intents().to(device), test.tensors

    @torch.no_grad()
    def outputs(function: Any, ids: Tensor) -> Tensor:
        model.eval()
        return torch.cat([function(part.to(device)).cpu() for part in ids.split(128)])

    if method == "HDFA on the frozen encoder":
        fitted = HDFA().fit(outputs(model.features, train.tensors[0]), train.tensors[1])
        return 100 * float((fitted.predict(outputs(model.features, x)) == y.numpy()).mean())
    plugin = HDFAPlugin(seed=seed) if method == "HDFAPlugin" else ReplayPlugin(20 * CLASSES)
    rates = [
        {"params": model.encoder.parameters()},
        {"params": model.head.parameters(), "lr": 1e-2},
    ]
    Naive(
        model=model,
        optimizer=torch.optim.Adam(rates, 5e-5),
        train_mb_size=32,
        train_epochs=EPOCHS,
        device=device,
        plugins=[plugin],
        evaluator=EvaluationPlugin(),
    ).train(nc_benchmark(train, test, EXPERIENCES, False, seed=seed).train_stream)
    predictor = plugin.predictor() if isinstance(plugin, HDFAPlugin) else model
    return 100 * float((outputs(predictor, x).argmax(1) == y).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="banking77.csv, with text, label and split")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--texts", type=int, default=40, help="training texts a class")
    parser.add_argument("--device", default="cpu")
    args, rows = parser.parse_args(), []
    train, test = read(args.data, "train", args.texts), read(args.data, "test", 20)
    for method in ("HDFAPlugin", "Replay", "HDFA on the frozen encoder"):
        start = time.perf_counter()
        with without_avalanche_warnings():
            scores = [run(method, train, test, seed, args.device) for seed in range(args.seeds)]
        rows.append([method, spread(scores), f"{(time.perf_counter() - start) / args.seeds:.0f}"])
    write_page(
        RESULTS / "text.md",
        "Banking77 through a Hugging Face encoder",
        f"`{ENCODER}` learns {CLASSES} intents in {EXPERIENCES} experiences, from at most "
        f"{args.texts} texts each, cut to {TOKENS} tokens, for {EPOCHS} epochs. The plugin and "
        "Replay both keep 20 texts a class and share one usual schedule, which was tuned for "
        f"neither. The final accuracy is on 20 test texts a class, over {args.seeds} seed(s). "
        "Banking77's training texts were in the shipped flows' meta-training.",
        markdown(["Method", "Accuracy", "Seconds"], rows),
    )


if __name__ == "__main__":
    main()
