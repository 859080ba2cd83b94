"""Tables with one row for each recording: BirdCLEF's, xeno-canto's, OpenSoundscape's and checklists."""

from typing import NamedTuple

import polars as pl

from fastbird.files.tables import Table
from fastbird.labels.columns import AUTHOR_COLUMNS, SITE_COLUMNS, RowLabels, read_one_hot, read_row_labels, split_labels
from fastbird.labels.flags import is_unsure
from fastbird.labels.recordings import catalogue_of_url
from fastbird.labels.taxonomy import NO_BIRD, Names, Taxon, taxa_of

FILE_COLUMNS = ("filename", "file", "file_name", "path", "filepath", "audio_file")
XENO_CANTO_COLUMNS = ("gen", "genus", "sp", "specific_epithet")
_XENO_CANTO_RATINGS = {"A": "5", "B": "4", "C": "3", "D": "2", "E": "1"}


class RecordingLabels(NamedTuple):
    source: str
    # file; the lists present, background, absent and unknown; complete, if all other classes are absent;
    # author, site, rating, license, catalogue and group
    rows: pl.DataFrame
    taxa: dict[str, Taxon]  # what the table itself says of its labels
    columns: list[str]  # that the labels came from


def read_metadata(
    table: Table, names: Names, column: str | None = None, group_by: str | None = None
) -> RecordingLabels:
    is_xeno_cantos = not column and table.find("gen", "genus") and table.find("sp", "specific_epithet")
    if is_xeno_cantos and not table.find("primary_label", "label"):
        table = _in_usual_columns(table)
    files = table.text(*FILE_COLUMNS)
    labels = (None if column else read_one_hot(table, [files.name], names)) or _row_labels(table, names, column)
    # BirdCLEF writes a Python list as text; people also write `a;b` or `a, b`.
    background = table.text("secondary_labels", required=False).str.strip_chars("[]")
    rows = pl.DataFrame(
        {
            "file": files,
            "present": labels.present,
            "background": "[" + background + "]",
            "absent": labels.absent,
            "unknown": labels.unknown,
            "author": table.text(*AUTHOR_COLUMNS, required=False),
            "site": table.text(*SITE_COLUMNS, required=False),
            "rating": table.text("rating", required=False).str.replace(",", ".").cast(pl.Float32, strict=False),
            "license": table.text("license", "licence", required=False),
            "catalogue": catalogue_of_url(table.text("url", required=False)),
        }
    )
    rows = rows.with_columns(group=table.text(group_by) if group_by else pl.lit(None, pl.String))
    lists = ["present", "background", "absent", "unknown"]
    rows = rows.with_columns(split_labels(pl.col(name)) for name in lists)
    rows = rows.with_columns(_resolved(rows[name], names) for name in lists)
    says_all = pl.col("present").list.eval(~is_unsure(pl.element())).list.any() & (not labels.judges_detections)
    rows = rows.with_columns(complete=says_all)
    is_doubted = is_unsure(pl.element()) | pl.element().str.ends_with("?")
    doubted = pl.col("present").list.eval(pl.element().filter(is_doubted).str.strip_chars_end("? "))
    rows = rows.with_columns(
        present=pl.col("present").list.eval(
            pl.element().filter(~is_doubted & (pl.element().str.to_lowercase() != NO_BIRD))
        ),
        unknown=pl.concat_list("unknown", doubted),
    )
    return RecordingLabels(table.source, rows, taxa_of(table, labels.present), labels.columns)


def _row_labels(table: Table, names: Names, column: str | None) -> RowLabels:
    labels = read_row_labels(table, names, column, compare_names=False)
    said = pl.select(pl.coalesce(labels.present, labels.absent, labels.unknown)).to_series()
    table.refuse(said.str.strip_chars("; ").fill_null("") == "", labels.columns[-1], "must not be empty")
    return labels


def _resolved(lists: pl.Series, names: Names) -> pl.Series:
    labels = lists.explode().drop_nulls().unique()
    return lists.list.eval(pl.element().replace(labels, names.resolved(labels)))


def _in_usual_columns(table: Table) -> Table:
    """xeno-canto's own columns. Its `file` is an address, and the label is the scientific name."""

    def cells(*names: str) -> pl.Series:
        return table.text(*names, required=False)

    numbers = cells("id", "recording_id", "catalogue number").str.strip_prefix("XC")
    scientific = table.text("gen", "genus") + " " + table.text("sp", "specific_epithet")
    columns = {
        "filename": cells("file-name", "filename").fill_null("XC" + numbers),
        "primary_label": scientific.replace("Mystery mystery", "?"),
        "scientific_name": scientific,
        "common_name": cells("en", "english_name"),
        "secondary_labels": cells("also", "other_species"),
        "author": cells("rec", "recordist"),
        "license": cells("lic", "license"),
        "rating": cells("q", "quality").replace_strict(_XENO_CANTO_RATINGS, default=None, return_dtype=pl.String),
        "url": "xeno-canto.org/" + numbers,
    }
    replaced = [found for name in (*columns, *FILE_COLUMNS) if (found := table.find(name))]
    return Table(table.source, table.cells.drop(set(replaced)).with_columns(**columns), table.separator)
