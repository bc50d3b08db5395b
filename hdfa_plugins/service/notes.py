"""What the commands keep in a classifier's notes: its backbone, and how its data was read."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from hdfa_plugins.classifier.hdfa import HDFA, snapshot_of
from hdfa_plugins.data.feature_tables import Layout

_LOCAL = "local-dir:"


class Backbone(NamedTuple):
    name: str  # as timm takes it
    size: int | None

    @property
    def folder(self) -> Path | None:
        local = self.name.startswith(_LOCAL)
        return Path(self.name.removeprefix(_LOCAL)).expanduser().resolve() if local else None

    def as_notes(self) -> dict[str, Any]:
        """Weights on disk are named in full, with a digest by which to know them again."""
        if self.folder is None:
            return {"backbone": self.name, "size": self.size}
        digest = _digest(self.folder)
        return {"backbone": f"{_LOCAL}{self.folder}", "size": self.size, "backbone_digest": digest}


def notes_of(model: HDFA) -> dict[str, Any]:
    """A user may have put anything there."""
    return model.notes if isinstance(model.notes, dict) else {}


def backbone_of(model: HDFA, saved: Path) -> Backbone | None:
    """The one that the notes name. Weights on disk may have moved along with the file `saved`."""
    notes = notes_of(model)
    name, size, digest = map(notes.get, ("backbone", "size", "backbone_digest"))
    if not isinstance(name, str):
        return None
    if not (size is None or (isinstance(size, int) and size > 0)):
        raise ValueError(
            f"The classifier's notes give the size as {size!r}. Make it a whole number."
        )
    if not (folders := folders_of(model, saved)):
        return Backbone(name, size)
    for folder in filter(Path.is_dir, folders):
        if digest in (None, _digest(folder)):
            return Backbone(f"{_LOCAL}{folder}", size)
    state = "holds other weights than" if any(map(Path.is_dir, folders)) else "is gone, which"
    raise ValueError(
        f"The backbone's folder {folders[0]} {state} the classifier was fitted with. Put those "
        f"weights back there, or in {folders[-1]}."
    )


def folders_of(model: HDFA, saved: Path) -> list[Path]:
    """Where weights on disk are looked for."""
    name = notes_of(model).get("backbone")
    if not (isinstance(name, str) and name.startswith(_LOCAL)):
        return []
    given, beside = Path(name.removeprefix(_LOCAL)).expanduser(), saved.resolve().parent
    return [beside / given, given.resolve(), beside / given.name]


def layout_of(model: HDFA) -> Layout:
    """How its training table was read, and the columns that it takes."""
    table = notes_of(model).get("table")
    ours = isinstance(table, dict) and table.keys() == set(Layout._fields)
    columns = snapshot_of(model).columns if model.classes else None
    return Layout(**table if ours else {})._replace(features=columns or ())  # type: ignore[arg-type]


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*")):
        if path.name in ("config.json", "model.safetensors") or path.suffix in (".bin", ".pth"):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
