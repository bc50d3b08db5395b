"""Files that list the classes in the order in which they are to arrive."""

from collections.abc import Sequence
from itertools import dropwhile

from hdfa_plugins._support.wording import some
from hdfa_plugins.data.checks import StrPath, reading, repeated
from hdfa_plugins.data.names import NameIndex
from hdfa_plugins.data.tables import SEPARATORS, read_table


def read_class_order(path: StrPath, class_names: Sequence[str]) -> list[int]:
    """The label of each class in the file, which names every class once.

    The names stand one to a line, in one column of a table, or all in one row. Lines above the
    first name are a title or a heading.
    """
    classes = NameIndex(class_names)
    # A mark that is part of some class's name, as in "tench, Tinca tinca", separates nothing.
    marks = "".join(mark for mark in SEPARATORS if not any(mark in name for name in class_names))
    with reading(path) as source:
        rows = read_table(source, marks or "\t").to_numpy().tolist()
        column = classes.column(rows)
        cells = max([row[column] for row in rows], *rows, key=classes.count)
        names = list(dropwhile(lambda name: classes.find(name) is None, filter(None, cells)))
        order = [label for label in map(classes.find, names) if label is not None]
        if unknown := [name for name in names or cells if classes.find(name) is None]:
            raise ValueError(
                f"the data has no class {some(unknown)}. Its {len(class_names)} classes are "
                f"{some(class_names)}."
            )
        if twice := repeated([class_names[label] for label in order]):
            raise ValueError(f"it lists {some(twice)} more than once. List each class once.")
        if missing := sorted(set(range(len(class_names))) - set(order)):
            raise ValueError(
                f"it lacks {some(class_names[label] for label in missing)}. List all "
                f"{len(class_names)} classes, one name a line."
            )
    return order
