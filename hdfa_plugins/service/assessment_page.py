"""`hdfa evaluate`'s report: one HTML page that needs no other file, script or network."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform

from hdfa_plugins.data import ImageSet
from hdfa_plugins.service.html import figure_html, write_html
from hdfa_plugins.service.stored import Assessment, headline

_MOST_CLASSES = 200  # in the matrix
_MISTAKES = 24
_STYLE = """
td.name, th.name { text-align: left; overflow-wrap: anywhere; }
.tall { max-height: 28rem; overflow: auto; width: fit-content; max-width: 100%; }
.tall thead th { position: sticky; top: 0; background: #fff; }
.matrix { max-height: 85vh; overflow: auto; border: 1px solid #ccc; width: fit-content;
          max-width: 100%; }
.matrix table { border-collapse: separate; border-spacing: 0; font-size: 11px; line-height: 1; }
.matrix th, .matrix td { padding: 0; min-width: 19px; height: 19px; text-align: center;
                         border: solid #eee; border-width: 0 1px 1px 0; font-weight: normal; }
.matrix th { position: sticky; background: #fff; }
.matrix th div { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; padding: 3px; }
.matrix thead th { top: 0; z-index: 1; }
.matrix thead th:first-child { left: 0; z-index: 2; }
.matrix thead div { writing-mode: vertical-rl; rotate: 180deg; max-height: 12rem; margin: auto;
                    text-align: left; }
.matrix tbody th { left: 0; text-align: right; }
.matrix tbody div { max-width: min(12rem, 30vw); }
.matrix tr:hover td:empty, .matrix tbody tr:hover th { background: #ffd; }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(9.5rem, 1fr)); gap: 1rem;
         font-size: 13px; overflow-wrap: anywhere; }
.cards img { width: 112px; height: 112px; object-fit: contain; display: block; }
"""


def write_assessment(
    path: Path, title: str, found: Assessment, inputs: Sequence[Any], images: ImageSet | None
) -> None:
    scores, sections = found.scores, ["<h2>Scores</h2>" + _table([], headline(found.scores))]
    if lacking := scores["unknown"]["classes"]:
        names = ", ".join(map(str, lacking[:20])) + (", …" if len(lacking) > 20 else "")
        sections.append(f"<p>The classifier lacks these classes: {escape(names)}</p>")
    if scores["samples"]:
        pairs = [(p["class"], p["predicted"], p["count"]) for p in scores["confused_pairs"]]
        classes = sorted(scores["per_class"], key=lambda c: (c["recall"] is None, c["recall"]))
        caption = "On the diagonal, the stated probability is the share that is right."
        sections += [
            "<h2>Most confused pairs</h2>" + _table(["Class", "Taken for", "Samples"], pairs, 2),
            "<h2>Confusion matrix</h2>" + _matrix(found),
            '<h2>Reliability</h2><div class="plots">'
            + figure_html(_reliability(scores["reliability"]), caption)
            + "</div>",
            "<h2>Worst mistakes</h2>" + _mistakes(found, inputs, images),
            "<h2>Classes, worst first</h2><p>Precision is the share of a class's predictions that "
            "are right, and recall the share of its samples that are found.</p>"
            + _table(["Class", "Samples", "Precision", "Recall"], [c.values() for c in classes]),
        ]
    write_html(path, title, "\n".join(sections), _STYLE)


def _table(heading: Sequence[str], rows: Sequence[Iterable[Any]], names: int = 1) -> str:
    """The first `names` columns are text."""

    def cell(column: int, value: Any, tag: str = "td") -> str:
        text = "–" if value is None else f"{value:.1f}%" if isinstance(value, float) else str(value)
        return f"<{tag}{' class=name' * (column < names)}>{escape(text)}</{tag}>"

    if not rows:
        return "<p>There are none.</p>"
    head = "".join(cell(k, name, "th") for k, name in enumerate(heading))
    body = "\n".join(f"<tr>{''.join(cell(*pair) for pair in enumerate(row))}</tr>" for row in rows)
    head = head and f"<thead><tr>{head}</tr></thead>"
    return f'<div class="tall"><table>{head}<tbody>{body}</tbody></table></div>'


def _matrix(found: Assessment) -> str:
    known = found.truth >= 0
    truth, predicted, total = found.truth[known], found.predicted[known], len(found.classes)
    wrong = truth != predicted
    trouble = np.bincount(np.concatenate([truth[wrong], predicted[wrong]]), minlength=total)
    shown = np.sort(np.argsort(-trouble, kind="stable")[:_MOST_CLASSES])
    inside = np.isin(truth, shown) & np.isin(predicted, shown)
    counts = np.zeros((len(shown), len(shown)), dtype=int)
    np.add.at(counts, tuple(shown.searchsorted(x[inside]) for x in (truth, predicted)), 1)
    shares = counts / np.bincount(truth, minlength=total)[shown, None].clip(1)
    order = [0]
    if len(shown) > 1:
        apart = squareform(2 - shares - shares.T, checks=False)
        order = leaves_list(linkage(apart, "average")).tolist()
        order.sort(key=lambda k: not trouble[shown[k]])  # Faultless classes come last.
    names = [escape(str(found.classes[k])) for k in shown]

    def cell(row: int, column: int) -> str:
        if not (count := counts[row, column]):
            return "<td></td>"
        colour = "40,110,190" if row == column else "215,60,40"
        shade = f"background:rgba({colour},{0.1 + 0.5 * shares[row, column] ** 0.5:.2f})"
        return f'<td style="{shade}" title="{names[row]} → {names[column]}">{count}</td>'

    heads = [f'<th title="{name}"><div>{name}</div></th>' for name in names]
    body = "\n".join(f"<tr>{heads[r]}{''.join(cell(r, c) for c in order)}</tr>" for r in order)
    part = f" These are the {len(shown)} most confused of {total:,}." if total > len(shown) else ""
    return (
        "<p>A row is a true class and a column is the prediction. Classes that are taken for each "
        f"other stand together.{part}</p>"
        f'<div class="matrix" tabindex="0"><table><thead><tr><th></th>'
        f"{''.join(heads[c] for c in order)}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def _reliability(bins: list[dict[str, float]]) -> Figure:
    figure = Figure((5.2, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="Stated probability (%)", ylabel="Accuracy (%)")
    samples, x, y = (np.array([b[key] for b in bins]) for key in bins[0])
    axes.plot([0, 100], [0, 100], color="0.7", linestyle="--")
    axes.plot(x, y, linewidth=1)
    axes.scatter(x, y, 10 + 400 * samples / samples.sum(), zorder=3)
    axes.set_title("A larger dot holds more samples", loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _mistakes(found: Assessment, inputs: Sequence[Any], images: ImageSet | None) -> str:
    wrong = np.flatnonzero((found.truth >= 0) & (found.truth != found.predicted))
    rows = wrong[np.argsort(-found.confidence[wrong], kind="stable")][:_MISTAKES].tolist()
    entries = [
        (inputs[r], *(found.classes[x[r]] for x in (found.truth, found.predicted)), float(p))
        for r, p in zip(rows, 100 * found.confidence[rows], strict=True)
    ]
    note = "<p>The wrong answers that were most certain. Some may be wrong labels.</p>"
    if images is None or not rows:
        return note + _table(["Row", "Class", "Taken for", "Probability"], entries, 3)
    cards = []
    for row, (name, truth, predicted, probability) in zip(rows, entries, strict=True):
        image, jpeg = images.image(row), io.BytesIO()
        image.thumbnail((160, 160))
        image.save(jpeg, "JPEG", quality=88)
        source, short = base64.b64encode(jpeg.getvalue()).decode(), getattr(name, "name", name)
        cards.append(
            f'<figure><img alt="{escape(str(name))}" src="data:image/jpeg;base64,{source}">'
            f"<figcaption><b>{escape(str(truth))}</b> taken for <b>{escape(str(predicted))}</b> "
            f"({probability:.0f}%)<br>{escape(str(short))}</figcaption></figure>"
        )
    return f'{note}<div class="cards">{"".join(cards)}</div>'
