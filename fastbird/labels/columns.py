"""Which columns of a table hold its labels, and what a reviewer made of each row."""

import re
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from fastbird.errors import FastbirdError, some
from fastbird.files.tables import Table
from fastbird.labels.flags import (
    CONFIDENCE_COLUMNS,
    VERDICT_COLUMNS,
    find_verdict_column,
    flags_of,
    has_scores,
    holds_flags,
)
from fastbird.labels.knowledge import ABSENT, PRESENT, UNKNOWN
from fastbird.labels.taxonomy import COMMON_COLUMNS, LABEL_COLUMNS, NO_BIRD, SCIENTIFIC_COLUMNS, Names

AUTHOR_COLUMNS = ("author", "recordist")
SITE_COLUMNS = ("site", "site_id", "site_name")
_KALEIDOSCOPES = ("auto id", "top1match")
_SPECIES_COLUMNS = (*LABEL_COLUMNS, "species_name", *_KALEIDOSCOPES, "class")
_NAME_COLUMNS = (*SCIENTIFIC_COLUMNS, *COMMON_COLUMNS)
_REVIEWERS_COLUMNS = ("manual id", "annotation")
_ABOUT_A_ROW = (*SITE_COLUMNS, *AUTHOR_COLUMNS, "notes", "note", "comments", "comment", "remarks")
_RAVENS_OWN = r"selection|view|channel|(begin|end) .*|.*\(.*\)|file offset|notes?|comments?"  # measures end in a unit

_NOTHING = [NO_BIRD, "noise", "none", "nothing", "background"]  # as a reviewer's correction
_SCORE_OR_FLAG = r"(?i)^(-?\d+[.,]\d+|\.\d+|true|false|yes|no)$"
_LIKE_NAMES = r"^\p{L}[^,]+$"


class RowLabels(NamedTuple):
    """A row's cells. Each may list several labels, and known names have become their class."""

    present: pl.Series  # `nocall` for no bird, and null where nothing is said
    absent: pl.Series
    unknown: pl.Series
    columns: list[str]  # that were used
    judges_detections: bool = False  # a row then speaks for its own species alone


def read_row_labels(table: Table, names: Names, column: str | None, compare_names: bool = True) -> RowLabels:
    """`column` holds the labels, if the user named one. `compare_names` checks common and scientific names too."""
    table = _in_usual_words(table)
    verdict_column = _verdict_column(table, names, column)
    if column:
        chosen = table.find(column) or table.text(column).name  # the second names what is missing
        return _reviewed(table, names, [chosen], None, verdict_column)
    species = [name for name in _filled(table, _SPECIES_COLUMNS) if name != verdict_column]
    spelt_out = _filled(table, _NAME_COLUMNS) if compare_names or not species else []
    candidates = [name for name in species if name.casefold() != "class"] + spelt_out
    candidates += [name for name in species if name.casefold() == "class"]
    reviewer = next(iter(_filled(table, _REVIEWERS_COLUMNS)), None)
    if reviewer and not (candidates and _reviews(table, names, reviewer, candidates)):
        candidates.append(reviewer)
        reviewer = None
    candidates = candidates or [_unusual_column(table, names, verdict_column)]
    _refuse_scores_and_flags(table, names, candidates[0])
    for other in candidates[1:]:
        _refuse_disagreement(table, names, candidates[0], other)
    return _reviewed(table, names, candidates, reviewer, verdict_column)


def has_label_column(table: Table) -> bool:
    return bool(table.find(*_SPECIES_COLUMNS, *_NAME_COLUMNS, *_REVIEWERS_COLUMNS))


def _filled(table: Table, usual_names: tuple[str, ...]) -> list[str]:
    found = dict.fromkeys(filter(None, map(table.find, usual_names)))
    return [name for name in found if table.cells[name].is_not_null().any()]


def _verdict_column(table: Table, names: Names, given: str | None) -> str | None:
    """One of the usual names, or a `label` of 0 and 1 beside a column of species."""
    label = table.find("label")
    is_flag = label and not given and holds_flags(table.cells[label]) and not _names_a_class(table, names, label)
    has_species = len(_filled(table, _SPECIES_COLUMNS + _NAME_COLUMNS)) > 1
    return find_verdict_column(table, given and table.find(given)) or (label if is_flag and has_species else None)


def _names_a_class(table: Table, names: Names, column: str) -> bool:
    return bool(names.classes_of(table.cells[column]).is_not_null().any())


def _reviews(table: Table, names: Names, reviewer: str, candidates: list[str]) -> bool:
    """Whether a column overrules the others. Beside a person's own labels it may be a second name, or a note."""
    cells = table.cells[reviewer]
    if not (has_scores(table) or table.find(*_KALEIDOSCOPES, "manual id")):
        return holds_flags(cells)
    is_species = _as_species(table, names, cells, candidates).is_not_null()
    is_understood = is_species | flags_of(cells).is_not_null() | cells.str.to_lowercase().is_in(_NOTHING)
    # Other text is a species that the detector never reported only if it stands among species.
    if is_species.any() or table.find("manual id"):
        is_understood |= cells.str.contains(_LIKE_NAMES)
    rule = f"may be a note, or may correct {candidates[0]}: give its species in --classes, or name --label-column"
    table.refuse(~is_understood.fill_null(False) & cells.is_not_null(), reviewer, rule)
    return True


def _as_species(table: Table, names: Names, cells: pl.Series, candidates: list[str]) -> pl.Series:
    """The label that each cell means: a class, or another row's species by any of its names there. Else null."""
    labels = _labels(table, names, candidates)
    pairs = [pl.DataFrame({"name": table.cells[column], "label": labels}) for column in candidates]
    known = {name.casefold(): label for name, label in pl.concat(pairs).drop_nulls().unique(maintain_order=True).rows()}
    in_table = cells.str.to_lowercase().replace_strict(known, default=None, return_dtype=pl.String)
    return names.classes_of(cells).fill_null(in_table)


def _labels(table: Table, names: Names, candidates: list[str]) -> pl.Series:
    """Where several columns name the species, as BirdNET's do, each row takes the first name that is known."""
    columns = [table.cells[name] for name in candidates]
    return pl.select(pl.coalesce(*map(names.classes_of, columns), *columns[:1])).to_series()


def _unusual_column(table: Table, names: Names, verdict_column: str | None) -> str:
    """An empty column of a usual name, or the only one of a Raven table that could hold species."""
    if empty := table.find(*_SPECIES_COLUMNS, *_NAME_COLUMNS, *_REVIEWERS_COLUMNS):
        others = _unusual_candidates(table, names, verdict_column)
        return others[0] if len(others) == 1 and _names_a_class(table, names, others[0]) else empty
    if len(others := _unusual_candidates(table, names, verdict_column)) == 1:
        return others[0]
    raise FastbirdError(
        f"Cannot tell which column of {table.source} holds the labels. "
        f"Name it with --label-column; it has: {some(table.columns, 12)}."
    )


def _unusual_candidates(table: Table, names: Names, verdict_column: str | None) -> list[str]:
    def could_be_species(name: str) -> bool:
        cells = table.cells[name].drop_nulls()
        is_number = cells.str.replace(",", ".").cast(pl.Float64, strict=False).is_not_null().all() and len(cells)
        return _names_a_class(table, names, name) or not (is_number or holds_flags(cells))

    if not table.find("begin time (s)"):
        return []
    own = [name for name in table.columns if name != verdict_column and not re.fullmatch(_RAVENS_OWN, name.casefold())]
    return [name for name in own if name != table.find(*CONFIDENCE_COLUMNS) and could_be_species(name)]


def _refuse_scores_and_flags(table: Table, names: Names, column: str) -> None:
    cells = table.cells[column]
    holds_only_flags = holds_flags(cells) and not _names_a_class(table, names, column)
    is_no_species = (cells.str.contains(_SCORE_OR_FLAG) | holds_only_flags) & names.classes_of(cells).is_null()
    rule = "holds scores or flags, not species: name the column of labels with --label-column, also if it is this one"
    table.refuse(is_no_species & cells.is_not_null(), column, rule)


def _in_usual_words(table: Table) -> Table:
    """Kaleidoscope writes Noise for no species, and joins several with commas."""
    columns = [table.cells[name] for name in _filled(table, (*_KALEIDOSCOPES, "manual id"))]
    usual = [cells.str.replace(r"(?i)^noise$", NO_BIRD).str.replace_all(",", ";") for cells in columns]
    return replace(table, cells=table.cells.with_columns(usual))


def _refuse_disagreement(table: Table, names: Names, used: str, other: str) -> None:
    """Two columns may name species in two ways, but each label must then keep to one name."""
    ours, theirs = (names.resolved(table.cells[name]).str.to_lowercase() for name in (used, other))
    are_classes = names.classes_of(table.cells[used]).is_not_null() & names.classes_of(table.cells[other]).is_not_null()
    share_a_vocabulary = are_classes | theirs.is_in(ours.implode()) | ours.is_in(theirs.implode())
    pairs = pl.DataFrame({"ours": ours, "theirs": theirs})
    usual = pl.col("theirs").drop_nulls().first().over("ours")
    has_two_names = pairs.select(pl.col("theirs") != usual).to_series()
    disagrees = (ours != theirs) & (share_a_vocabulary | has_two_names)
    rule = f"must agree with {used}, or else name the column of labels with --label-column"
    table.refuse(disagrees.fill_null(False), other, rule)


def _reviewed(
    table: Table, names: Names, candidates: list[str], reviewer: str | None, verdict_column: str | None
) -> RowLabels:
    """The labels in `candidates`, after the reviewer's corrections and verdicts."""
    nothing = pl.Series([None] * table.cells.height, dtype=pl.String)
    labels = _labels(table, names, candidates)
    if not (reviewer or verdict_column):
        return RowLabels(labels, nothing, nothing, candidates[:1])

    verdicts = nothing
    if verdict_column:
        verdicts = flags_of(table.cells[verdict_column])
        is_unclear = verdicts.is_null() & table.cells[verdict_column].is_not_null()
        table.refuse(is_unclear, verdict_column, "must be yes, no, unsure or empty")
    written = table.cells[reviewer] if reviewer else nothing
    species = _as_species(table, names, written, candidates)
    flags = flags_of(written).zip_with(species.is_null(), nothing)
    rows = pl.DataFrame({"label": labels, "written": written, "species": species, "flag": flags, "verdict": verdicts})

    is_kaleidoscopes = bool(table.find("manual id"))
    is_nothing = pl.col("species").is_null() & pl.col("written").str.to_lowercase().is_in(_NOTHING)
    correction = pl.when(pl.col("flag").is_null() & ~is_nothing).then(pl.coalesce("species", "written"))
    by_correction = (
        pl.when(pl.col("species") == pl.col("label"))
        .then(pl.lit(PRESENT))
        .when(pl.col("species").is_not_null() | is_nothing)
        .then(pl.lit(ABSENT))  # other text may be a note, and leaves the detection in doubt
    )
    is_replaced = by_correction == ABSENT
    verdict = pl.when(is_replaced).then(by_correction).otherwise(pl.coalesce("verdict", "flag", by_correction))
    # Of their own labels, people may mark only those that are wrong.
    marks_only_faults = not (has_scores(table) or is_kaleidoscopes or PRESENT in verdicts or PRESENT in flags)
    verdict = verdict.fill_null(PRESENT if marks_only_faults else UNKNOWN)
    is_rejected_again = (verdict != PRESENT) & (correction == pl.col("label"))
    found = rows.select(
        present=pl.when(verdict == PRESENT).then("label").when(~is_rejected_again.fill_null(False)).then(correction),
        absent=pl.when(verdict == ABSENT).then("label"),
        unknown=pl.when(verdict == UNKNOWN).then("label"),
    )
    used = [name for name in (reviewer, verdict_column, candidates[0]) if name]
    judges = bool(verdict_column) or holds_flags(written) or is_kaleidoscopes
    return RowLabels(found["present"], found["absent"], found["unknown"], used, judges)


def read_one_hot(table: Table, place_columns: list[str], names: Names) -> RowLabels | None:
    """OpenSoundscape's form: a column of 0 and 1 for each class, with an empty cell for unknown. Else None."""
    others = [*place_columns, *map(table.find, _ABOUT_A_ROW)]
    classes = [name for name in table.columns if name not in others]
    flags = {name: flags_of(table.cells[name]) for name in classes}
    are_flags = all((flags[name].is_null() == table.cells[name].is_null()).all() for name in classes)
    if has_label_column(table) or table.find(*VERDICT_COLUMNS, "begin time (s)") or not (classes and are_flags):
        return None
    if table.find("detected", "flag", "checked", "reviewed"):
        return None

    def listed(verdict: str) -> pl.Series:
        cells = [
            pl.when(flags[name].fill_null(UNKNOWN) == verdict).then(pl.lit(names.find(name) or name))
            for name in classes
        ]
        return pl.select(pl.concat_str(cells, separator=";", ignore_nulls=True).replace("", None)).to_series()

    return RowLabels(listed(PRESENT), listed(ABSENT), listed(UNKNOWN), ["one for each class"], judges_detections=True)


def split_labels(cells: pl.Expr) -> pl.Expr:
    """A cell's labels: `owl;wren`, or a Python list as text."""
    quoted = cells.str.extract_all(r"""'[^']*'\s*[,\]]|"[^"]*"|[^\s\[\],;][^\[\],;]*""")
    quoted = quoted.list.eval(pl.element().str.strip_chars("'\"],; \t"))
    labels = pl.when(cells.str.contains(r"^\[.*\]$")).then(quoted).otherwise(cells.str.split(";"))
    stripped = pl.element().str.strip_chars()
    return labels.list.eval(stripped.filter(stripped != "")).fill_null([])
