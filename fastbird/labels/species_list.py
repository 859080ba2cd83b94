"""A user's choice of species, from a list or from a file with one name a line."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from fastbird.errors import FastbirdError, did_you_mean, some
from fastbird.files.folders import PathLike
from fastbird.files.tables import normal, read_text
from fastbird.labels.taxonomy import LABEL_COLUMNS, Names, Taxonomy

log = logging.getLogger(__name__)


def chosen_species(species: PathLike | Iterable[str] | None, known: Taxonomy) -> list[str]:
    if species is None:
        return list(known)
    if isinstance(species, str | os.PathLike):
        lines = [line.strip(' \t,;"') for line in normal(read_text(Path(species))).splitlines()]
        species = [line for line in lines if line and line.casefold() not in LABEL_COLUMNS]
    names = Names(known)
    listed = list(species)
    found = {name: names.find(name) for name in listed}
    if unknown := [name for name, label in found.items() if label is None]:
        hint = did_you_mean(unknown[0], known) or " --taxonomy can map other names."
        if len(unknown) == len(found):
            raise FastbirdError(f"None of the species ({some(unknown)}) is a class.{hint}")
        log.warning("Ignoring %d species that are not classes: %s.%s", len(unknown), some(unknown), hint)
    if not found:
        raise FastbirdError("The list of species is empty.")
    wanted = set(found.values())
    return [name for name in known if name in wanted]
