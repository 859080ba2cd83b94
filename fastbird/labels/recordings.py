"""Which recording a file is, whatever its length or encoding: by its catalogue number, or as a clip of another file."""

import hashlib
import re

import polars as pl

# A review clip is <score>_<number>_<source>_<start>s_<end>s.
_REVIEW_CLIP = r"^[\d.]+_\d+_(.+)_[\d.]+s_[\d.]+s$"
FOLDER_MARK = "__"  # stands for the slash, where a clip's name needs its source's folders

# xeno-canto, iNaturalist, the Colombian Sound Archive and the Macaulay Library.
_CATALOGUE = r"(?i)(?:^|[^a-z])(?:(XC)[ _-]?(\d{1,7})|(iNat)[ _-]?(\d+)|(CSA)-?(\d{3,})|(ML)(\d{5,}))(?:\D|$)"
# XC12_20240501_050000 and XC01_0001 are from recorders that someone named so.
_FROM_A_RECORDER = r"\d{8}\D\d{6}|\d{4}-\d\d-\d\d\D\d\d\D?\d\d|(?i)(XC|CSA)0\d\d?(\D|$)"
_ADDRESSES = {
    "XC": r"xeno-canto\.org/(\d+)",
    "INAT": r"inaturalist\.org/sounds/(\d+)",
    "ML": r"macaulaylibrary\.org/(?:asset|audio)/(\d+)",
}


def stems(files: pl.Series) -> pl.Series:
    return files.str.extract(r"([^/\\]*?)(?:\.[A-Za-z][A-Za-z0-9]{1,3})?$")


def catalogue_numbers(files: pl.Series) -> pl.Series:
    """As in XC125458, or null."""
    names = stems(files)
    parts = names.str.extract_groups(_CATALOGUE).struct.unnest()
    letters = pl.coalesce("1", "3", "5", "7").str.to_uppercase()
    digits = pl.coalesce("2", "4", "6", "8").str.strip_chars_start("0")
    return parts.select(pl.when(~names.str.contains(_FROM_A_RECORDER)).then(letters + digits)).to_series()


def catalogue_of_url(urls: pl.Series) -> pl.Series:
    return pl.select(pl.coalesce(name + urls.str.extract(address) for name, address in _ADDRESSES.items())).to_series()


def clip_sources(files: pl.Series) -> pl.Series:
    """The name of the recording that each review clip was cut from; null for other files."""
    return stems(files).str.extract(_REVIEW_CLIP)


def clip_sites(files: pl.Series) -> pl.Series:
    """The folders of each clip's source, where its name has them."""
    return clip_sources(files).str.extract(f"^(.+){FOLDER_MARK}")


def origins(index: pl.DataFrame) -> pl.DataFrame:
    """Recordings that share a value in any of these columns are one recording, or parts of one."""
    sources = clip_sources(index["file"]).str.to_lowercase()
    own_names = stems(index["file"]).str.to_lowercase()
    return index.select(
        "audio_hash",
        catalogue=pl.coalesce(catalogue_numbers(index["file"]), "catalogue"),
        clipped=pl.coalesce(sources, pl.when(own_names.is_in(sources.drop_nulls().implode())).then(own_names)),
    )


def safe_name(text: str) -> str:
    """One harmless file name. A checksum keeps apart texts that had to be changed."""
    plain = re.sub(r"[^\w .()'-]|^[ .-]|[ .]$", "_", text).encode()[:120].decode(errors="ignore")
    return plain if plain == text else f"{plain}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def names_in_clips(file: str, stem: str) -> set[str]:
    """What a clip of this file may call its source: its stem, after any number of its folders."""
    parts = [*re.split(r"[/\\]", file)[:-1], stem]
    return {stem, *(safe_name(FOLDER_MARK.join(parts[first:])) for first in range(len(parts)))}
