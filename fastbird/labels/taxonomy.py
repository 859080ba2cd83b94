"""Classes and their other names: scientific and common, and their family and order."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from fastbird.files.folders import Record
from fastbird.files.tables import Table, read_table

NO_BIRD = "nocall"
ANY_CALL = "call"  # a no-call detector's only class
LABEL_COLUMNS = ("primary_label", "ebird_code", "species_code", "label", "labels", "birds", "species")
SCIENTIFIC_COLUMNS = ("scientific_name", "sci_name")
COMMON_COLUMNS = ("common_name", "primary_com_name")


class Taxon(Record):
    scientific: str | None = None
    common: str | None = None
    family: str | None = None
    order: str | None = None


Taxonomy = Mapping[str, Taxon]  # by class, in order


def read_taxonomy(path: Path) -> dict[str, Taxon]:
    """BirdCLEF's or eBird's taxonomy, any list of labels, or a sample submission with one column a class."""
    table = read_table(path, (*LABEL_COLUMNS, *SCIENTIFIC_COLUMNS, *COMMON_COLUMNS, "row_id"))
    if row_id := table.find("row_id"):
        names = [] if table.find("birds", "target") else table.columns
        return {name: Taxon() for name in names if name != row_id}
    return taxa_of(table)


def taxa_of(table: Table, labels: pl.Series | None = None) -> dict[str, Taxon]:
    """What a table says of each row's label."""
    columns = {
        "scientific": SCIENTIFIC_COLUMNS,
        "common": COMMON_COLUMNS,
        "family": ("family", "family_sci_name"),
        "order": ("order1", "order"),
    }
    facts = {field: table.text(*names, required=False) for field, names in columns.items()}
    labels = table.text(*LABEL_COLUMNS) if labels is None else labels
    rows = pl.DataFrame({"label": labels} | facts).drop_nulls("label")
    return {
        row.pop("label"): Taxon(**row) for row in rows.unique("label", keep="first", maintain_order=True).to_dicts()
    }


def merged(classes: Iterable[str], *sources: Taxonomy) -> dict[str, Taxon]:
    """What the sources know of each class. Later ones win, and any wins over what the name itself says."""
    return {
        name: Taxon(
            **{
                field: value
                for source in ({name: _in_name(name)}, *sources)
                for field, value in source.get(name, Taxon()).model_dump(exclude_none=True).items()
            }
        )
        for name in classes
    }


def _in_name(name: str) -> Taxon:
    """BirdNET's classes are `Scientific name_Common name`."""
    scientific, _, common = name.partition("_")
    return Taxon(scientific=scientific, common=common) if _has_two_names(name) else Taxon()


def _has_two_names(name: str) -> bool:
    """As in `Strix aluco_Tawny Owl`, or `Dog_Dog`."""
    scientific, _, common = name.partition("_")
    return bool(common) and (" " in scientific or scientific == common)


def normalise_name(name: str) -> str:
    """A name without the differences of case, spaces and apostrophes that typing and pasting bring."""
    return " ".join(name.casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())


class Names:
    """Finds the class that a label means, by any of its names and in any letter case."""

    def __init__(self, taxonomy: Taxonomy) -> None:
        self._classes = set(taxonomy)
        meanings: dict[str, set[str]] = {}
        for label, taxon in taxonomy.items():
            for name in filter(None, (label, taxon.scientific, taxon.common)):
                meanings.setdefault(normalise_name(name), set()).add(label)
        self._meaning = {name: labels.pop() for name, labels in meanings.items() if len(labels) == 1}

    def find(self, label: str) -> str | None:
        if label in self._classes:
            return label
        whole = normalise_name(label)
        parts = whole.split("_") if _has_two_names(whole) else []
        return next(filter(None, map(self._meaning.get, [whole, *parts])), None)

    def translation(self, names: Iterable[str]) -> dict[str, str]:
        """Another model's classes that are ours too, each with our name. Of two for one, the closer name counts."""
        found = {name: ours for name in names if (ours := self.find(name))}
        by_scientific_name = {self.find(name.partition("_")[0]) for name in found}
        return {
            name: ours
            for name, ours in found.items()
            if ours not in by_scientific_name or self.find(name.partition("_")[0]) == ours or name == ours
        }

    def resolved(self, labels: pl.Series) -> pl.Series:
        """Each label's class. An unknown label stays as it is, but for the no-break spaces of pasted text."""
        return self.classes_of(labels).fill_null(labels.str.replace_all("\N{NO-BREAK SPACE}", " "))

    def classes_of(self, labels: pl.Series) -> pl.Series:
        """Each label's class, or null where it is unknown."""
        found = {label: self.find(label) for label in labels.drop_nulls().unique()}
        return labels.replace_strict(found, default=None, return_dtype=pl.String) if found else labels


def class_numbers(labels: pl.Series, classes: Sequence[str]) -> np.ndarray:
    """Each label's place among the classes: -1 for no bird, and for a label that is not a class."""
    return labels.cast(pl.Enum(classes), strict=False).to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
