"""One HTML page that needs no other file, script or network."""

import base64
import io
import os
from html import escape

from matplotlib.figure import Figure

from hdfa_plugins._support.atomic import atomic_path

DPI = 130
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1, dt, dd { overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; }
h2 { font-size: 1.15rem; margin-top: 2rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #ddd; text-align: right; }
thead th { border-bottom: 2px solid #222; vertical-align: bottom; }
th:first-child { text-align: left; white-space: nowrap; }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr));
         gap: 1.5rem; }
figure { margin: 0; }
img { width: 100%; }
figcaption, dt, p { color: #555; }
dl { display: grid; grid-template-columns: fit-content(40%) 1fr; gap: .1rem 1.5rem; }
dd { margin: 0; }
"""


def write_html(path: str | os.PathLike[str], title: str, body: str, style: str = "") -> None:
    page = f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{_STYLE}{style}</style>
</head>
<body>
<h1>{escape(title)}</h1>
{body}
</body>
</html>
"""
    with atomic_path(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def figure_html(figure: Figure, caption: str) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI)
    source, text = base64.b64encode(png.getvalue()).decode(), escape(caption)
    image = f'<img alt="{text}" src="data:image/png;base64,{source}">'
    return f"<figure>{image}<figcaption>{text}</figcaption></figure>"
