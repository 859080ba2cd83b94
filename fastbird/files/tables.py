"""The one reader of users' tables, and the one way that their text is written to CSV."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Literal

import charset_normalizer
import polars as pl

from fastbird import limits
from fastbird.errors import FastbirdError, some

# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first.
_FORMULA = r"^('*[=+\-@\t\r])"
_ESCAPED_FORMULA = r"^'('*[=+\-@\t\r])"
_LINE = " line"  # no real column has this name, since names are stripped


def as_text(cells: pl.Expr) -> pl.Expr:
    """Cells for a CSV that a spreadsheet will not run. `read_table` undoes this."""
    return cells.str.replace(_FORMULA, "'$1")


def from_text(cells: pl.Expr) -> pl.Expr:
    return cells.str.replace(_ESCAPED_FORMULA, "$1")


def header_as_text(name: str) -> str:
    return re.sub(_FORMULA, r"'\1", name)


def header_from_text(name: str) -> str:
    return re.sub(_ESCAPED_FORMULA, r"\1", name)


def write_table(
    frame: pl.DataFrame, file: Path | BinaryIO, header: bool = True, separator: str = ",", missing: str = ""
) -> None:
    """CSV, or with a tab the unquoted lines that Raven and Audacity read."""
    cells = as_text(pl.col(pl.String))
    quoting: Literal["necessary", "never"] = "necessary"
    if separator == "\t":
        cells = cells.str.replace_all(r"[\t\r\n]", " ").str.replace('^"', "'\"")
        quoting = "never"
    safe = frame.with_columns(cells).rename(header_as_text)
    safe.write_csv(file, include_header=header, separator=separator, quote_style=quoting, null_value=missing)


def write_tables(parts: Iterable[pl.DataFrame], path: Path, header: bool = True, separator: str = ",") -> None:
    """One table, whose parts come one by one."""
    with path.open("wb") as file:
        for number, part in enumerate(parts):
            write_table(part, file, header and not number, separator)


def normal(text: str) -> str:
    """One spelling for accents, which macOS and spreadsheets compose differently."""
    return unicodedata.normalize("NFC", text)


def _key(name: str) -> str:
    plain = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_.()*?-]+", "_", plain).strip("_")  # R writes `Begin.Time..s.`


@dataclass(frozen=True)
class Table:
    """Cells are stripped text, or null where empty: `007` and `7` are different labels."""

    source: str
    cells: pl.DataFrame
    separator: str | None = None

    @property
    def columns(self) -> list[str]:
        return [name for name in self.cells.columns if name != _LINE]

    def find(self, *names: str) -> str | None:
        """The column that has the first of these names, in any letter case."""
        for name in names:
            found = [column for column in self.columns if _key(column) == _key(name)]
            if len(found) > 1:
                raise FastbirdError(f"{self.source} has more than one column named {name}. Keep one.")
            if found:
                return found[0]
        return None

    def text(self, *names: str, required: bool = True) -> pl.Series:
        """A column by any of its names. If `required`, it must exist and have no empty cell."""
        column = self.find(*names)
        if column is None:
            if required:
                raise FastbirdError(
                    f"{self.source} needs a column named {' or '.join(names)}. It has: {some(self.columns, 12)}."
                )
            return pl.Series(names[0], [None] * self.cells.height, dtype=pl.String)
        if required:
            self.refuse(self.cells[column].is_null(), column, "must not be empty")
        return self.cells[column]

    def numbers(self, column: str) -> pl.Series:
        """Finite numbers, with a decimal point or a decimal comma."""
        values = self.with_decimal_points(column).cast(pl.Float64, strict=False)
        self.refuse(~values.is_finite().fill_null(False), column, "must be a number")
        return values

    def with_decimal_points(self, column: str) -> pl.Series:
        """A column's cells with decimal commas as points. `1,200` is refused where its comma may group thousands."""
        cells = self.cells[column]
        grouped = cells.str.contains(r"^[1-9]\d{0,2},\d{3}$")
        is_settled = (cells.str.contains(",", literal=True) & ~grouped).any()
        if not is_settled and (self.separator == "," or cells.str.contains(".", literal=True).any()):
            self.refuse(grouped, column, "must have a decimal point, and no comma between thousands")
        return cells.str.replace(",", ".", literal=True)

    def refuse(self, bad: pl.Series, column: str, rule: str) -> None:
        """Raise for the first row where `bad` holds."""
        if bad.any():
            row = self.cells.filter(bad).row(0, named=True)
            found = "an empty cell" if row[column] is None else repr(row[column])
            raise FastbirdError(f"{self.source}, line {row[_LINE]}: {column} {rule}; found {found}.")


class NoHeaderError(FastbirdError):
    """The file is no table of the expected kind."""


def read_text(path: Path) -> str:
    if not path.is_file():
        raise FastbirdError(f"{path} is not a file.")
    if path.stat().st_size > limits.TABLE_BYTES:
        raise FastbirdError(f"{path} is larger than {limits.TABLE_BYTES / 1e6:.0f} MB. Split it.")
    # One-character samples keep it from judging by looks, which can prefer Windows-1252 to valid UTF-8.
    decoded = charset_normalizer.from_path(
        path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf, steps=1, chunk_size=1
    ).best()
    if decoded is None:
        raise FastbirdError(f"{path} is not text in a known encoding. Save it as CSV in UTF-8.")
    return io.StringIO(str(decoded), newline=None).read()


def read_table(path: Path, known_columns: Collection[str], text: str | None = None, exact: bool = False) -> Table:
    """Read CSV or TSV. Its header is the line that holds most of `known_columns`; a title may come first.

    If `exact`, accents keep their spelling, as a path must to be opened.
    """
    text = read_text(path) if text is None else text
    lines = text.split("\n", 50)[:50]
    header_at = _header_line(lines, known_columns)
    if header_at is None:
        raise NoHeaderError(f"{path} has no header that names any of: {some(known_columns, 12)}.")
    separator = ","
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", ","]  # beside the others, a comma is part of a column's name
    with suppress(csv.Error):  # a single column has no separator
        separator = sniffer.sniff(lines[header_at], ",;\t|").delimiter
    if separator == "\t" and "begin time" in lines[header_at].casefold():
        return _read_raven(path, text.split("\n")[header_at:], header_at, exact)
    body = io.StringIO(re.sub(r'" +(?=[,;\t|\n])', '"', text.split("\n", header_at)[-1]))
    # Strictly, or one stray quote would swallow the rows after it.
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        names = [header_from_text(normal(name.strip())) for name in next(reader)]
        rows = [(header_at + reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise FastbirdError(f"{path}, line {header_at + reader.line_num}: {error}. Check its quotes.") from error
    return replace(from_rows(str(path), names, rows, exact), separator=separator)


def _read_raven(path: Path, lines: Sequence[str], lines_before: int, exact: bool) -> Table:
    """Raven quotes nothing, so a quote in a note is only a character."""
    header, *rows = ([unquoted(cell) for cell in line.split("\t")] for line in lines)
    names = [header_from_text(normal(name)) for name in header]
    return replace(from_rows(str(path), names, list(enumerate(rows, lines_before + 2)), exact), separator="\t")


def unquoted(cell: str) -> str:
    """A cell without the quotes that a spreadsheet put around all of it."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell.strip()


def from_frame(frame: pl.DataFrame, source: str = "the table") -> Table:
    """A frame that a caller built, read by the same rules as a file."""
    lists = pl.col(name for name, kind in frame.schema.items() if isinstance(kind, pl.List))
    cells = frame.with_columns(lists.cast(pl.List(pl.String)).list.join(";")).cast(pl.String).fill_null("")
    return from_rows(source, frame.columns, list(enumerate(cells.rows(), 1)))


def _header_line(lines: Sequence[str], known_columns: Iterable[str]) -> int | None:
    known = {_key(name) for name in known_columns}
    hits = [len(known & {_key(cell) for cell in re.split(r'[,;\t|"]', line)}) for line in lines]
    return hits.index(max(hits)) if max(hits) else None


def from_rows(
    source: str, names: Sequence[str], rows: Sequence[tuple[int, Sequence[str]]], exact: bool = False
) -> Table:
    """A table from its column names, and rows of (line number, cells)."""
    named = {name: place for place, name in enumerate(names) if name}
    if repeated := [name for place, name in enumerate(names) if name and named[name] != place]:
        raise FastbirdError(f"{source} has more than one column named {some(repeated)}. Keep one.")
    width = max(named.values()) + 1
    for line, row in rows:
        if any(cell.strip() for cell in row[width:]):
            raise FastbirdError(f"{source}, line {line} has more cells than the header. Check its quotes.")
    columns = {name: [row[at] if at < len(row) else "" for _, row in rows] for name, at in named.items()}
    stripped = pl.all().str.strip_chars()
    cells = from_text(stripped if exact else stripped.str.normalize("NFC"))
    frame = pl.DataFrame(columns, schema=dict.fromkeys(named, pl.String)).select(cells.replace("", None))
    frame = frame.with_columns(pl.Series(_LINE, [line for line, _ in rows], dtype=pl.Int64))
    return Table(source, frame.filter(pl.any_horizontal(pl.exclude(_LINE).is_not_null())))
