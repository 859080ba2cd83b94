"""Tables with one row for each recording."""

import polars as pl

from fastbird.files.tables import Table

FILE_COLUMNS = ("filename", "file", "file_name", "path", "filepath")
LABEL_COLUMNS = ("primary_label", "ebird_code", "species_code", "label", "labels", "birds", "species")
NO_BIRD = "nocall"
ANY_CALL = "call"  # a no-call detector's only class


def read_metadata(table: Table) -> pl.DataFrame:
    """One row for each listed recording: file, primary, secondary, author, rating, license."""
    # BirdCLEF writes a Python list as text; people also write `a;b`.
    listed = table.text("secondary_labels", required=False).fill_null("")
    names = listed.str.extract_all(r"""'[^']*'\s*[,\]]|"[^"]*"|[^\s\[\],;][^\[\],;]*""")
    names = names.list.eval(pl.element().str.strip_chars("'\"],; \t"))
    ratings = table.text("rating", required=False).str.replace(",", ".")
    files = table.text(*FILE_COLUMNS)
    cells = table.text(*LABEL_COLUMNS)
    labels = cells.str.extract_all(r"[^;\s](?:[^;]*[^;\s])?")
    table.refuse(labels.list.len() == 0, cells.name, "must not be empty")
    return pl.DataFrame(
        {
            "file": files,
            "primary": labels.list.first(),
            "secondary": labels.list.slice(1).list.concat(names.list.eval(pl.element().filter(pl.element() != ""))),
            "author": table.text("author", "recordist", required=False),
            "rating": ratings.cast(pl.Float32, strict=False),
            "license": table.text("license", "licence", required=False),
        }
    )
