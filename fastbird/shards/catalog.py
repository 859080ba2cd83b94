"""Which recordings a folder holds, and their labels and classes."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

import polars as pl
from pydantic import TypeAdapter, ValidationError

from fastbird import limits
from fastbird.errors import FastbirdError, some
from fastbird.files.finding import list_audio
from fastbird.files.scores import require_class_names
from fastbird.files.tables import read_text
from fastbird.labels.folder_names import from_folders, is_review, is_reviewed_clip
from fastbird.labels.knowledge import ABSENT, PRESENT, UNKNOWN, Gaps
from fastbird.labels.matching import FileMatcher, match_files, renamed
from fastbird.labels.metadata import RecordingLabels
from fastbird.labels.reading import announce, read_labels, read_timed
from fastbird.labels.recordings import catalogue_numbers, clip_sites
from fastbird.labels.sites import matches_in
from fastbird.labels.taxonomy import Names, Taxon, Taxonomy, merged, normalise_name, read_taxonomy
from fastbird.shards.shardset import Labelling

log = logging.getLogger(__name__)

_NAMES = pl.List(pl.String)
_RECORDINGS = pl.Schema(
    {
        "file": pl.String(),
        "primary": pl.String(),
        "secondary": _NAMES,  # with timed labels, all that the recording holds
        "absent": _NAMES,
        "author": pl.String(),
        "rating": pl.Float32(),
        "license": pl.String(),
        "source": pl.String(),  # recordings with the same one share a fold
        "unknown": _NAMES,
        "site": pl.String(),  # as do these
        "catalogue": pl.String(),  # its number there, where its name does not say
    }
)
_BY_FOLDER = "folder"
_BY_NAME = "name:"


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    metadata: Path | None = None
    labels: Path | None = None
    label_column: str | None = None
    gaps: Gaps | None = None
    unlabelled: bool = False
    classes: Path | None = None
    taxonomy: Path | None = None
    group_by: str | None = None


@dataclass
class Catalog:
    recordings: pl.DataFrame
    labelling: Labelling
    left_out: dict[str, str] = field(default_factory=dict)  # why, by file
    spans: pl.DataFrame | None = None  # with the columns of TIMED_SPANS
    taxonomy: dict[str, Taxon] = field(default_factory=dict)  # its keys are the classes, in order
    paths: dict[str, Path] = field(default_factory=dict)  # by file
    scored: tuple[str, ...] = ()  # the classes that the competition scores


def build_catalog(src: Path, options: LabelOptions) -> Catalog:
    if not src.is_dir():
        raise FastbirdError(f"{src} is not a folder. Point --src at the folder of recordings.")
    listing = list_audio([src], repeats=True)
    problems = {name: problem for name, (_, problem) in listing.problems.items()}
    if not (paths := listing.audio):
        raise FastbirdError(f"{src} holds no audio files. {some(map(': '.join, problems.items()), 1)}".strip())
    if sum(map(bool, (options.metadata, options.labels, options.unlabelled))) > 1:
        raise FastbirdError("Give only one of --metadata, --labels and --unlabelled.")
    if options.gaps and not options.labels:
        raise FastbirdError("--gaps goes with --labels.")
    if options.label_column and not (options.labels or options.metadata):
        raise FastbirdError("--label-column goes with --labels or --metadata.")
    pattern = options.group_by if (options.group_by or "").startswith(_BY_NAME) else None
    options = replace(options, group_by=_BY_FOLDER) if pattern else options  # neither needs a table
    if options.unlabelled:
        if options.group_by not in (None, _BY_FOLDER):
            raise FastbirdError(
                "With --unlabelled there is no table, so --group-by can only be folder or name:PATTERN."
            )
        table = options.classes or options.taxonomy  # through which an outside teacher's names map
        catalog = Catalog(
            _recordings({"file": file} for file in paths), "none", taxonomy=read_taxonomy(table) if table else {}
        )
    else:
        catalog = _labelled(src, paths, options)
    if options.group_by == _BY_FOLDER:
        files = catalog.recordings["file"]
        groups = _groups_by_name(files, pattern) if pattern else [str(PurePosixPath(file).parent) for file in files]
        catalog.recordings = catalog.recordings.with_columns(source=pl.Series(groups, dtype=pl.String))
    catalog.recordings = catalog.recordings.sort("file")
    catalog.paths = paths
    catalog.left_out |= problems
    return catalog


def _groups_by_name(files: pl.Series, option: str) -> list[str | None]:
    found = matches_in(files, option, "--group-by")
    if unmatched := [file for file, match in zip(files, found, strict=True) if match is None]:
        raise FastbirdError(f"--group-by {option} does not match {some(unmatched)}.")
    return found


def _labelled(src: Path, files: Mapping[str, Path], options: LabelOptions) -> Catalog:
    class_table = options.classes or _beside(src, ["taxonomy.csv", "sample_submission.csv"])
    listed = read_taxonomy(class_table) if class_table else {}
    reference = options.taxonomy or _beside(src, ["eBird_Taxonomy*.csv"])
    known = read_taxonomy(reference) if reference else {}
    names = Names(merged(listed, known, listed) if listed else known)
    if options.labels:
        catalog = _from_timed(options.labels, files, names, options)
    elif metadata := options.metadata or _metadata_beside(src):
        catalog = _from_metadata(metadata, files, names, options)
    else:
        catalog = _from_folders(src, files, names, options.group_by)

    rows = catalog.recordings
    found = sorted(set(rows["primary"].drop_nulls()))
    if catalog.spans is not None or not catalog.taxonomy:  # in metadata, a secondary label alone makes no class
        found = sorted({*found, *(label for labels in rows["secondary"] for label in labels)})
    if options.classes and found and not set(listed) & set(found):
        raise FastbirdError(f"{options.classes} lists none of the recordings' labels ({some(found)}).")
    classes = _classes(listed, class_table, [] if options.classes else found)
    catalog.taxonomy = merged(classes, catalog.taxonomy, known, listed)
    _keep_classes(catalog, classes)
    if scored := _beside(src, ["scored_birds.json"]):
        try:
            listed_there = TypeAdapter(set[str]).validate_json(read_text(scored))
        except ValidationError:
            raise FastbirdError(f"{scored} is not a JSON list of species.") from None
        catalog.scored = tuple(name for name in classes if name in listed_there)
    return catalog


def _metadata_beside(src: Path) -> Path | None:
    """By its exact name: `test_audio` must not pick up the labels of `train_audio`, nor `a` the scores in `A.csv`."""
    stem = src.name.removesuffix("_short_audio").removesuffix("_audio")
    return next(filter(Path.is_file, (src.parent / (stem + end) for end in ("_metadata.csv", ".csv"))), None)


def _beside(src: Path, patterns: Iterable[str]) -> Path | None:
    """The first file beside `src` that fits a pattern, in any letter case."""
    neighbours = sorted(src.parent.glob("*"))
    fitting = (path for pattern in patterns for path in neighbours if fnmatch(path.name.casefold(), pattern.casefold()))
    return next((path for path in fitting if path.is_file()), None)


def _classes(listed: Taxonomy, table: Path | None, found: Sequence[str]) -> list[str]:
    # A table that was merely found must not cost the user recordings.
    unlisted = [name for name in found if name not in listed]
    if listed:
        log.info("Classes from %s", table)
        if unlisted:
            log.warning("Adding %d classes that %s lacks: %s", len(unlisted), table, some(unlisted))
    classes = [*listed, *unlisted]
    spellings = Counter(map(normalise_name, classes))
    if alike := [name for name in classes if spellings[normalise_name(name)] > 1]:
        log.warning("Classes that are spelt almost alike stay apart: %s. --classes can join them", some(alike))
    require_class_names(classes)
    if len(classes) > limits.CLASSES:
        raise FastbirdError(f"There are {len(classes)} classes, more than {limits.CLASSES}. Give --classes.")
    return classes


def _keep_classes(catalog: Catalog, classes: Sequence[str]) -> None:
    rows = catalog.recordings
    valid = set(classes)
    if not classes:
        raise FastbirdError("No recording has a label. For noise or soundscapes, add --unlabelled.")
    kept = rows.filter(pl.col("primary").is_in(classes).fill_null(True))
    catalog.left_out |= dict.fromkeys(rows.join(kept, "file", "anti")["file"], "its label is not a class")
    if unknown := sorted({label for labels in kept["secondary"] for label in labels} - valid):
        log.warning("Ignoring %d further labels that are not classes: %s", len(unknown), some(unknown))
    secondary = [sorted(set(labels) & valid - {primary}) for primary, labels in kept["primary", "secondary"].rows()]
    catalog.recordings = kept.with_columns(pl.Series("secondary", secondary, dtype=_NAMES))
    if catalog.spans is not None:
        # Where only another bird is marked, no class is present. Any other verdict on it says nothing.
        is_stranger = ~pl.col("label").is_in(classes).fill_null(True)
        spans = catalog.spans.filter(~is_stranger | (pl.col("complete") & (pl.col("verdict") == PRESENT)))
        verdict = pl.when(is_stranger).then(pl.lit(ABSENT)).otherwise("verdict")
        catalog.spans = spans.with_columns(pl.when(~is_stranger).then("label"), verdict=verdict)


def _recordings(rows: Iterable[Mapping[str, object]]) -> pl.DataFrame:
    return pl.DataFrame(list(rows), _RECORDINGS).with_columns(pl.col(_NAMES).fill_null([]))


def _from_folders(src: Path, files: Iterable[str], names: Names, group_by: str | None) -> Catalog:
    if group_by not in (None, _BY_FOLDER):
        raise FastbirdError(f"--group-by {group_by} needs a table with that column. Give --metadata.")
    if is_review(src) and not is_reviewed_clip(pl.Series(list(files), dtype=pl.String)).any():
        raise FastbirdError(f"{src} holds clips to review. Sort some into folders named Positive and Negative.")
    rows, left_out = from_folders(files, src.resolve().name, names)
    if not rows:
        raise FastbirdError(
            f"{src} has no labels. Give --metadata or --labels, put each species in its own folder, "
            "or add --unlabelled."
        )
    present = {label for row in rows for label in (row["primary"], *row["secondary"])}
    if lone := sorted({label for row in rows for label in row["absent"] if not names.find(label)} - present):
        raise FastbirdError(
            f"There are only negative examples of {some(lone)}. Add a folder of positive ones, such as "
            f"{lone[0]}/, or move them to noise/."
        )
    log.info("Labels from folder names")
    recordings = _recordings(rows)
    sites = pl.when(not group_by).then(clip_sites(recordings["file"]))
    return Catalog(recordings.with_columns(site=sites), "recordings", left_out)


def _from_metadata(path: Path, files: Mapping[str, Path], names: Names, options: LabelOptions) -> Catalog:
    group_by = None if options.group_by == _BY_FOLDER else options.group_by
    labels = read_labels(path, names, options.label_column, group_by)
    if not isinstance(labels, RecordingLabels):
        raise FastbirdError(f"{path} has times. Give it as --labels.")
    announce(labels)
    rows = _with_their_audio(labels, files)
    if repeats := rows.height - rows["file"].n_unique():
        log.warning("%d rows of %s repeat a file; further labels become secondary", repeats, path.name)
    listed = set(rows["file"])
    left_out = {file: f"no row in {path.name}" for file in files if file not in listed}

    says_something = pl.col("complete") | (pl.concat_list("present", "absent").list.len() > 0)
    is_in_doubt = (pl.concat_list("present", "absent").list.len() == 0) & (pl.col("unknown").list.len() > 0)
    usable = rows.filter(says_something & ~is_in_doubt)
    left_out |= dict.fromkeys(sorted(listed - set(usable["file"])), "its label is doubtful or not reviewed")
    recordings = usable.group_by("file", maintain_order=True).agg(
        pl.col("author", "rating", "license", "site", "catalogue", "group").drop_nulls().first(),
        pl.col("absent", "unknown").explode().drop_nulls(),
        primary=pl.col("present").explode().drop_nulls().first(),
        secondary=pl.concat_list("present", "background").explode().drop_nulls(),
    )
    recordings = recordings.with_columns(
        source="group" if group_by else "author",
        site=pl.when(not options.group_by).then("site"),
        catalogue=pl.when(catalogue_numbers(recordings["file"]).is_null()).then("catalogue"),
    )
    taxonomy = labels.taxa or dict.fromkeys(recordings["primary"].drop_nulls(), Taxon())
    return Catalog(_recordings(recordings.to_dicts()), "recordings", left_out, taxonomy=taxonomy)


def _with_their_audio(labels: RecordingLabels, files: Mapping[str, Path]) -> pl.DataFrame:
    """The rows that have audio, under its name. xeno-canto's downloads keep only the number of the table's name."""
    rows = labels.rows
    matcher = FileMatcher(files)
    by_name = pl.Series(matcher.match(rows["file"], labels.source, rows["present"].list.first()), dtype=pl.String)
    matched = by_name.fill_null(pl.Series(matcher.by_catalogue(rows["catalogue"]), dtype=pl.String))
    _report_missing(rows["file"].filter(matched.is_null()).to_list(), rows.height, Path(labels.source))
    return rows.with_columns(file=matched).drop_nulls("file")


def _from_timed(path: Path, files: Mapping[str, Path], names: Names, options: LabelOptions) -> Catalog:
    group_by = None if options.group_by == _BY_FOLDER else options.group_by
    timed = read_timed(path, names, options.label_column, group_by)
    announce(timed, options.gaps)
    matched = match_files(timed.files, files, str(path))
    _report_missing([name for name, file in matched.items() if file is None], len(matched), path)
    spans = renamed(timed.spans, matched, files)
    gaps = options.gaps or timed.gaps
    if options.gaps == "absent":  # only the user's word makes a file that no table mentions count as free of birds
        spoken_for = set(files)
    elif gaps == "absent":
        spoken_for = set(filter(None, matched.values()))
    else:
        spoken_for = set(spans.filter(pl.col("verdict") != UNKNOWN)["file"])
    in_each_file = spans.with_columns(file=pl.concat_list("file", "end_file")).explode("file")
    by_file = in_each_file.group_by("file").agg(
        secondary=pl.col("label").filter(verdict=PRESENT).drop_nulls(),
        source=pl.col("source").min(),
        site=pl.when(not options.group_by).then(pl.col("site").min()),
    )
    labelled = {row["file"]: row for row in by_file.to_dicts()}
    spoken_for |= set(spans["end_file"].drop_nulls())
    return Catalog(
        _recordings(labelled.get(file, {"file": file}) for file in files if file in spoken_for),
        "gaps absent" if gaps == "absent" else "gaps unchecked",
        {file: "no labels; --gaps absent counts it as free of birds" for file in files if file not in spoken_for},
        spans,
    )


def _report_missing(missing: Sequence[str], total: int, path: Path) -> None:
    if len(missing) == total:
        raise FastbirdError(f"{path} names none of the audio files; it has {some(missing) or 'no rows'}. Check --src.")
    if missing:
        log.warning("%d rows or tables of %s have no audio: %s", len(missing), path.name, some(missing))
