"""Augmented and synthetic features of handwritten digits, turned back into images.

The backbone and the generator, a variational autoencoder's decoder, are trained here.
"""

from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor, nn

from benchmarks import pages
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, write_section
from hdfa_plugins import HDFA, plots
from hdfa_plugins.experiments.report import save_figure

LATENT, DRAWS, PAIRS, SHOWN = 8, 20, 10, 3
STEPS = 300


def train(
    networks: list[nn.Module], loss: Callable[[Tensor], Tensor], count: int, steps: int
) -> None:
    """`loss` takes the rows of a batch, out of `count`."""
    optimizer = torch.optim.Adam(nn.ModuleList(networks).parameters(), 3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(torch.randint(count, (128,))).backward()
        optimizer.step()


def train_backbone(images: Tensor, labels: Tensor) -> nn.Module:
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32))
    head = nn.Linear(32, 10)

    def loss(rows: Tensor) -> Tensor:
        return nn.functional.cross_entropy(head(backbone(images[rows])), labels[rows])

    train([backbone, head], loss, len(images), STEPS)
    return backbone


def train_generator(images: Tensor) -> nn.Module:
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 2 * LATENT))
    layers = [nn.Linear(LATENT, 96), nn.GELU(), nn.Linear(96, 64), nn.Sigmoid()]
    generator = nn.Sequential(*layers, nn.Unflatten(1, (8, 8)))

    def loss(rows: Tensor) -> Tensor:
        mean, log_variance = encoder(images[rows]).chunk(2, -1)
        made = generator(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        return (20 * (made - images[rows]).square().sum() + divergence) / len(rows)

    train([encoder, generator], loss, len(images), 5 * STEPS)
    return generator


def main() -> None:
    arguments(__doc__, data=False)
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16).float(), torch.tensor(digits.target)
    backbone, generator = train_backbone(images, labels), train_generator(images)
    drawn = plots.augment(HDFA().fit(backbone(images), labels), draws=DRAWS)
    judge = KNeighborsClassifier().fit(images.flatten(1), labels)

    kinds = {
        "augmented": (drawn.augmented, torch.tensor(drawn.classes)[:, None]),
        "synthetic": (drawn.synthetic[:PAIRS], torch.tensor(drawn.pairs[:PAIRS])),
    }
    rows, made = [], {}
    for kind, (features, wanted) in kinds.items():
        targets, wanted = features.flatten(0, 1), wanted.repeat_interleave(DRAWS, 0)
        latents = torch.randn(len(targets), LATENT)
        for stage, steps in (("at the random start", 0), ("optimised", STEPS)):
            found = plots.reverse_map(targets, drawn, backbone, generator, latents, steps=steps)
            read = torch.tensor(judge.predict(found.images.flatten(1)))
            share = 100 * (read[:, None] == wanted).any(1).float().mean()
            rows.append([f"{kind}, {stage}", f"{found.distances.mean():.2f}", f"{share:.1f}"])
        made[kind] = found.images.unflatten(0, (-1, DRAWS))

    real = torch.stack([images[labels == digit][0] for digit in drawn.classes])
    parents = real[kinds["synthetic"][1]]
    grid = {"real": real} | {f"augmented {k + 1}": made["augmented"][:, k] for k in range(SHOWN)}
    grid |= {"first parent": parents[:, 0]}
    grid |= {f"synthetic {k + 1}": made["synthetic"][:, k] for k in range(SHOWN)}
    grid |= {"second parent": parents[:, 1]}
    figure = plots.image_grid({name: 1 - row for name, row in grid.items()})
    save_figure(figure, pages.RESULTS / "reverse-mapping.png")
    write_section(
        "elsewhere",
        "Reverse mapping",
        f"scikit-learn's digits, one seed, {DRAWS} features for each of 10 real and {PAIRS} "
        "synthetic classes. An image is read by its 5 nearest real images in pixel space. A "
        "synthetic class's image counts if it is read as either parent.",
        markdown(["features", "distance to the feature", "read as its class (%)"], rows),
        "![Digits made from augmented and synthetic features](reverse-mapping.png)",
    )


if __name__ == "__main__":
    main()
