"""Reads a table of edges as people save it."""

import csv
import gzip
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import charset_normalizer
import numpy as np
from numpy.typing import NDArray

from torch_normnets import arguments
from torch_normnets.datamodules.graph import Costs, Nodes
from torch_normnets.datamodules.labels import label_text, number_ends

Column = str | int
Decimal = Literal[".", ","]

MAX_BYTES = 2**32
"""Of a file's text, after unpacking."""

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DELIMITERS = "\t;|, "
_LINES_BEFORE_HEADER = 100
_THOUSANDS = {mark: re.compile(rf"\+?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")


@dataclass(frozen=True)
class EdgeList:
    """Nodes are numbered in the order in which their labels first appear."""

    labels: list[str]
    ends: Nodes
    weights: Costs
    two_way: NDArray[np.bool_]


class _Layout(NamedTuple):
    delimiter: str
    columns: list[int]
    """Of the source, the target and, if there is one, the weight."""
    header: list[str]
    """Empty if the file has none."""
    skipped: int
    """Lines up to the first row."""

    def fields(self, row: Sequence[str]) -> list[str]:
        return [row[column] if column < len(row) else "" for column in self.columns]

    def is_edge(self, line: str) -> bool:
        fields = self.fields(_split(line, self.delimiter))
        return all(fields) and all(map(_is_number, fields[2:]))


def read_edges(
    path: str | Path,
    source: Column,
    target: Column,
    weight: Column | None,
    decimal: Decimal | None = None,
    encoding: str | None = None,
) -> EdgeList:
    """See `GraphDataModule.from_csv`."""
    arguments.one_of("decimal", decimal, (None, ".", ","))
    wanted = [source, target] if weight is None else [source, target, weight]
    text = re.split(r"\r\n?|\n", _read_text(path, encoding))
    layout = _find_layout(text, wanted, path)
    names = [name if isinstance(name, str) else f"field {name}" for name in wanted]
    header, first = layout.header, layout.columns[0]
    width, kind = len(header), header.index("type") if "type" in header else None

    edges: list[list[str]] = []
    lines: list[int] = []
    two_way: list[bool] = []
    limit = csv.field_size_limit(2**31 - 1)  # another column may hold a road's whole geometry
    try:
        for line, row in _rows(text, layout, path):
            fields = layout.fields(row)
            if header and _key(fields[0]) == header[first] and _keys(row) == header:
                continue  # files that were joined end to end
            width = width or len(row)
            if any(row[width:]):
                raise ValueError(
                    f"{path}, line {line}: {len(row)} fields, but the "
                    f"{'header' if header else 'first row'} has {width}. Put quotes around values "
                    f"that contain {layout.delimiter!r}."
                )
            if not all(fields):
                missing = names[fields.index("")]
                raise ValueError(
                    f"{path}, line {line}: {missing} is missing. Fill in or delete the row."
                )
            edges.append(fields)
            lines.append(line)
            two_way.append(kind is not None and _keys(row[kind : kind + 1]) == ["undirected"])
    finally:
        csv.field_size_limit(limit)
    if not edges:
        raise ValueError(f"{path} has no edges. Rows that start with # are comments.")

    labels, ends = number_ends([edge[0] for edge in edges], [edge[1] for edge in edges])
    _check_comments(text, layout, labels, path)
    weights = np.ones(len(edges))
    if weight is not None:
        cells = [edge[2] for edge in edges]
        mark = decimal or _decimal_mark(cells, lines, layout.delimiter, path)
        weights = np.array([_number(cell, mark) for cell in cells])
        for bad in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
            problem = "is negative" if weights[bad] < 0 else "is not a finite number"
            raise ValueError(
                f"{path}, line {lines[bad]}: the {names[2]} {cells[bad]!r} {problem}. "
                "Correct or delete the row."
            )
    return EdgeList(labels, ends, weights, np.array(two_way))


def _read_text(path: str | Path, encoding: str | None) -> str:
    try:
        with (gzip.open if Path(path).suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = bytearray()
            while len(content) <= MAX_BYTES and (chunk := file.read(2**24)):
                content += chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}.") from None
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} holds over {MAX_BYTES:,} bytes. Use from_edges for such a graph.")
    encodings = [encoding.lower().removesuffix("sig").rstrip("-_")] if encoding else _ENCODINGS
    readings = charset_normalizer.from_bytes(content, threshold=math.inf, cp_isolation=encodings)
    if not readings:
        raise ValueError(f"{path} is not text in {' or '.join(encodings)}. Pass encoding=.")
    # Its ranking goes by how much a reading looks like prose, which a table does not.
    return str(min(readings, key=lambda reading: "utf_8" not in reading.could_be_from_charset))


def _key(name: str) -> str:
    return re.sub(r"[\s_\-]+", "", label_text(name).casefold()).lstrip("#~")


def _keys(names: Sequence[str]) -> list[str]:
    return [_key(name) for name in names]


def _split(line: str, delimiter: str) -> list[str]:
    content = line[:100_000].rstrip().removesuffix(";")
    row = next(csv.reader([content], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _is_comment(line: str) -> bool:
    return line.lstrip(" ").startswith("#")


def _is_row(line: str) -> bool:
    return bool(line.strip(_DELIMITERS)) and not _is_comment(line)


def _is_number(cell: str) -> bool:
    return any(not math.isnan(_number(cell, mark)) for mark in ".,")


def _find_layout(text: Sequence[str], wanted: Sequence[Column], path: str | Path) -> _Layout:
    if any(re.fullmatch(r"p\s+sp\s+\d+\s+\d+\s*", line) for line in text[:_LINES_BEFORE_HEADER]):
        raise ValueError(
            f"{path} is in the DIMACS format, and not a table. Split its lines that start with "
            "'a', and pass their last three fields to GraphDataModule.from_edges."
        )
    if len({_key(str(name)) for name in wanted}) < len(wanted):
        raise ValueError(f"source, target and weight must be different columns, but got {wanted}.")
    names = [name for name in wanted if isinstance(name, str)]
    if len(names) == len(wanted):
        return _find_header(text, names, path)
    if names:
        raise ValueError(
            f"Give all columns by name or all by number, not {wanted}. For a file without costs, "
            "pass weight=None."
        )
    return _without_header(text, [arguments.count("a column", c, minimum=0) for c in wanted])


def _without_header(text: Sequence[str], columns: list[int]) -> _Layout:
    """The delimiter is the first that makes edges of the last row and of one of the first.

    Lines that it does not split, above the first edge, are titles.
    """
    rows = [(number, line) for number, line in enumerate(text) if _is_row(line)] or [(0, "")]
    layouts = [_Layout(delimiter, columns, [], 0) for delimiter in _DELIMITERS]
    for layout in layouts:
        for number, line in rows[:_LINES_BEFORE_HEADER] if layout.is_edge(rows[-1][1]) else ():
            if layout.is_edge(line):
                return layout._replace(skipped=number)
            if sum(map(bool, _split(line, layout.delimiter))) > 1:
                return layout
    return max(layouts, key=lambda layout: len(_split(rows[0][1], layout.delimiter)))


def _find_header(text: Sequence[str], wanted: Sequence[str], path: str | Path) -> _Layout:
    """The last line that has every wanted column, before the first edge. Metadata may repeat it."""
    keys, found, likeliest = _keys(wanted), None, (0, 0, ["nothing"])
    for number, line in enumerate(text[:_LINES_BEFORE_HEADER], 1):
        if found and _is_row(line) and found.is_edge(line):
            break
        for delimiter in _DELIMITERS:
            names = _split(re.sub(r"^[#~] (?! *\t)", "", line), delimiter)
            header = _keys(names)
            if set(keys) <= set(header) and (
                delimiter != " " or _is_table(text, number, len(names))
            ):
                for name in wanted:
                    if header.count(_key(name)) > 1:
                        raise ValueError(f"{path} has two columns named {name!r}. Rename one.")
                if not (found and found.header == header):
                    found = _Layout(delimiter, list(map(header.index, keys)), header, number)
                break
            rank = (len(set(keys) & set(header)), min(2, len(names)) * (delimiter != " "))
            likeliest = (*rank, names) if rank > likeliest[:2] else likeliest
    if found:
        return found
    bare = _without_header(text, list(range(len(wanted))))
    first = _split(next(filter(_is_row, text[bare.skipped :]), ""), bare.delimiter)
    is_usual = keys == ["source", "target", "weight"][: len(keys)] and len(first) == len(keys)
    if is_usual and not likeliest[0] and all(map(_is_number, first)) and first != ["0", "1", "2"]:
        return bare  # 0, 1, 2 may be the header that pandas gives to columns without names
    raise ValueError(
        f"{path} has no header with the columns {', '.join(wanted)}; the likeliest one has "
        f"{', '.join(likeliest[2][:12])[:200]}. Name yours with source=, target= and weight=. If "
        "the file has no header, give numbers: source=0, target=1, weight=2."
    )


def _is_table(text: Sequence[str], start: int, width: int) -> bool:
    """Split at spaces, a title such as "source and target by weight" would pass for a header."""
    following = next(filter(_is_row, text[start : start + _LINES_BEFORE_HEADER]), "")
    return len(_split(following, " ")) in (width, width - 1) and "\t" not in following


def _rows(text: list[str], layout: _Layout, path: str | Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that is neither empty nor a comment, with the number of its line."""
    body = ["" if _is_comment(line) else line for line in text[layout.skipped :]]
    if layout.delimiter != ";" and next(filter(_is_row, body), "").rstrip().endswith(";"):
        body = [line.rstrip().removesuffix(";") for line in body]
    reader = csv.reader(
        (line + "\n" for line in body), delimiter=layout.delimiter, skipinitialspace=True
    )
    start = 0
    for cells in reader:
        row, line = [cell.strip() for cell in cells], layout.skipped + start + 1
        # A note may run over several lines, but not over what looks like other edges.
        if reader.line_num > start + 1 and (
            any("\n" in field for field in layout.fields(cells))
            or any(
                layout.is_edge(rest.replace('"', "")) for rest in body[start + 1 : reader.line_num]
            )
        ):
            raise ValueError(
                f"{path}, line {line}: a quote opens here and is not closed on this line. "
                "Close or remove it."
            )
        if any(row):
            yield line, row
        start = reader.line_num


def _check_comments(
    text: Sequence[str], layout: _Layout, labels: Sequence[str], path: str | Path
) -> None:
    """Where nodes have names like #1, a row that starts with one may well be an edge."""
    marked = {label for label in labels if label.startswith("#")}
    for number, line in enumerate(text[layout.skipped :] if marked else (), layout.skipped + 1):
        if _is_comment(line) and (first := _split(line, layout.delimiter)[0]) in marked:
            raise ValueError(
                f"{path}, line {number}: this may be a comment, or an edge of the node {first!r}. "
                "Put quotes around labels that start with #, or delete the row."
            )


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
    if (all_marked and (delimiter == ";" or mark == ".")) or (delimiter, mark) == (",", "."):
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
