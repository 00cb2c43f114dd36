"""Reads a table of edges as people save it."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

import charset_normalizer
import numpy as np
from numpy.typing import NDArray

from torch_normnets import arguments

Decimal = Literal[".", ","]

_DELIMITERS = ",;\t| "
_LINES_BEFORE_HEADER = 100
_THOUSANDS = {mark: re.compile(rf"\+?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")


@dataclass(frozen=True)
class EdgeList:
    """Nodes are numbered in the order in which their labels first appear."""

    labels: list[str]
    sources: NDArray[np.int64]
    targets: NDArray[np.int64]
    weights: NDArray[np.float64]


def read_edges(
    path: str | Path,
    source: str,
    target: str,
    weight: str | None,
    decimal: Decimal | None = None,
    encoding: str | None = None,
) -> EdgeList:
    """See `GraphDataModule.from_csv`."""
    arguments.one_of("decimal", decimal, (None, ".", ","))
    encodings = [encoding] if encoding else ["utf_8", "utf_16", "cp1252"]
    text = charset_normalizer.from_path(path, threshold=1, cp_isolation=encodings).best()
    if text is None:
        raise ValueError(f"{path} is not text in {' or '.join(encodings)}. Pass encoding=.")
    stream = io.StringIO(str(text), newline=None)
    wanted = [source, target] if weight is None else [source, target, weight]
    delimiter, header_line, header = _find_header(stream, wanted, path)
    columns = [header.index(_key(name)) for name in wanted]

    numbers: dict[str, int] = {}
    ends: list[int] = []
    cells: list[str] = []
    lines: list[int] = []
    for line, row in _rows(stream, delimiter, header_line, path):
        fields = [row[column] if column < len(row) else "" for column in columns]
        if not any(row) or (row[0].startswith("#") and not all(fields)):
            continue
        if _key(fields[0]) == header[columns[0]] and list(map(_key, row)) == header:
            continue  # files that were joined end to end
        if any(row[len(header) :]):
            raise ValueError(
                f"{path}, line {line}: {len(row)} fields, but the header has {len(header)}. Put "
                f"quotes around values that contain {delimiter!r}."
            )
        if not all(fields):
            missing = wanted[fields.index("")]
            raise ValueError(
                f"{path}, line {line}: {missing} is missing. Fill in or delete the row."
            )
        ends += (numbers.setdefault(label, len(numbers)) for label in fields[:2])
        cells += fields[2:]
        lines.append(line)
    if not lines:
        raise ValueError(f"{path} has a header but no edges.")

    weights = np.ones(len(lines))
    if weight is not None:
        mark = decimal or _decimal_mark(cells, lines, delimiter, path)
        weights = np.array([_number(cell, mark) for cell in cells])
        for bad in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
            problem = "is negative" if weights[bad] < 0 else "is not a finite number"
            raise ValueError(
                f"{path}, line {lines[bad]}: the {weight} {cells[bad]!r} {problem}. "
                "Correct or delete the row."
            )
    return EdgeList(list(numbers), np.array(ends[::2]), np.array(ends[1::2]), weights)


def _key(name: str) -> str:
    return re.sub(r"[\s_\-]+", "", name.casefold()).lstrip("#")


def _find_header(
    stream: io.StringIO, wanted: Sequence[str], path: str | Path
) -> tuple[str, int, list[str]]:
    """The delimiter, the line and the names of the first line that has every wanted column."""
    keys, likeliest = {_key(name) for name in wanted}, (0, 0, ["nothing"])
    if len(keys) < len(wanted):
        raise ValueError(f"source, target and weight must be different columns, but got {wanted}.")
    for line, text in enumerate(islice(stream, _LINES_BEFORE_HEADER), 1):
        for delimiter in _DELIMITERS:
            content = text[:10_000].removeprefix("# ")
            names = next(csv.reader([content], delimiter=delimiter, skipinitialspace=True), [])
            header = [_key(name) for name in names]
            # Split at spaces, a title such as "source and target by weight" would pass too.
            if keys <= set(header) and (delimiter != " " or _is_table(stream, len(text.split()))):
                for name in wanted:
                    if header.count(_key(name)) > 1:
                        raise ValueError(f"{path} has two columns named {name!r}. Rename one.")
                return delimiter, line, header
            rank = (len(keys & set(header)), min(2, len(names)) * (delimiter != " "))
            likeliest = (*rank, names) if rank > likeliest[:2] else likeliest
    raise ValueError(
        f"{path} has no header with the columns {', '.join(wanted)}; the likeliest one has "
        f"{', '.join(likeliest[2][:12])}. Name yours with source=, target= and weight=."
    )


def _is_table(stream: io.StringIO, width: int) -> bool:
    position = stream.tell()
    following = next((line for line in stream if line.strip()), "")
    stream.seek(position)
    return len(following.split()) in (width, width - 1) and "\t" not in following


def _rows(
    stream: io.StringIO, delimiter: str, header_line: int, path: str | Path
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    start = header_line + 1
    try:
        for row in reader:
            yield start, [cell.strip() for cell in row]
            start = header_line + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {start}: {error}. Is a quote left open?") from None


def _decimal_mark(
    cells: Sequence[str], lines: Sequence[int], delimiter: str, path: str | Path
) -> str:
    """Decide for the whole column, from any value that can be read in only one way."""
    doubtful = None
    for row, cell in enumerate(cells):
        marks = [mark for mark in cell if mark in ".,"]
        if len(set(marks)) == 2 or (len(marks) == 1 and not _THOUSANDS[marks[0]].fullmatch(cell)):
            return marks[-1]
        if len(marks) > 1:
            return "," if marks[0] == "." else "."
        if marks and doubtful is None:
            doubtful = row
    if doubtful is None:
        return "."
    # Only values like 1,234 are left. Whole numbers beside them suggest thousands.
    mark = "," if "," in cells[doubtful] else "."
    all_marked = all(mark in cell for cell in cells)
    if (delimiter == ";" and all_marked) or (delimiter != ";" and mark == "."):
        return mark
    raise ValueError(
        f"{path}, line {lines[doubtful]}: in {cells[doubtful]!r}, {mark!r} may mark decimals or "
        'thousands. Pass decimal="," or decimal=".".'
    )


def _number(cell: str, mark: str) -> float:
    """The value, or NaN."""
    other = "," if mark == "." else "."
    whole, _, fraction = _SPACED_THOUSANDS.sub("", cell).replace("−", "-").partition(mark)
    if _THOUSANDS[other].fullmatch(whole.lstrip("-")):
        whole = whole.replace(other, "")
    if other in whole or "_" in cell:
        return math.nan
    try:
        return float(f"{whole}.{fraction}" if fraction else whole)
    except ValueError:
        return math.nan
