"""`annotate`: write a side table for a shard set, from a model of ours or from an outside teacher's results."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
from tqdm import tqdm

from fastbird.audio.reader import resampled
from fastbird.errors import FastbirdError, some
from fastbird.files.folders import PathLike
from fastbird.files.learnt import parse_learnt, path_beside
from fastbird.files.runs import fold_folder, folds_in
from fastbird.files.scores import (
    KEY_COLUMNS,
    checked_times,
    classes_of,
    embeddings_frame,
    read_parquet,
    read_scores,
    scores_frame,
)
from fastbird.labels import birdnet
from fastbird.labels.matching import match_files, renamed
from fastbird.labels.taxonomy import ANY_CALL, Names
from fastbird.models.opening import open_scorer
from fastbird.models.scorer import Scorer
from fastbird.options import checks_options
from fastbird.prediction.predictor import Predictor, Scored
from fastbird.shards.shardset import ShardSet
from fastbird.shards.side_tables import SideTable, TableName

_OUTPUTS = {"calls": "probabilities", "scores": "probabilities", "frames": "frames", "embeddings": "embeddings"}
_FRAMES = {"file": pl.String, "start": pl.Float64, "end": pl.Float64, "label": pl.String, "score": pl.Float32}

log = logging.getLogger(__name__)


@checks_options()
def annotate(
    shards: PathLike,
    *,
    model: PathLike | Scorer | None = None,
    source: PathLike | None = None,
    table: TableName | None = None,
    hop: float | None = None,
    species: PathLike | Iterable[str] | None = None,
    label_file: PathLike | None = None,
    device: str | None = None,
    out: PathLike | None = None,
) -> SideTable | list[SideTable]:
    """Score a shard set with a `model` (ours, a run or BirdNET's file), or take an outside teacher's `source`.

    The table goes into the set, or into the folder `out`, and replaces an earlier one of its name. By default a no-call
    detector writes `calls`, and any other model `scores`. A folder of folds writes a table for each, under `out`.
    """
    data = ShardSet.find(shards)
    if source is not None and model is None and {table, hop, device, label_file} == {None} and not species:
        name, rows = read_outside(Path(source), data)
        listing = path_beside(Path(source).resolve())
        learnt = parse_learnt(listing.read_bytes()) if listing.is_file() else ()
        return SideTable.write(data, name, [rows], Path(source).name, learnt, out)
    if source is not None or model is None:
        raise FastbirdError("Give either --model, or --from with no other option but --out.")
    if isinstance(model, Scorer) or not (folds := folds_in(model)):
        return _scored(data, open_scorer(model, device, label_file), table, hop, species, out)
    if out is None:
        raise FastbirdError(f"{model} has a run for each fold. Name a folder for their tables with --out.")
    return [
        _scored(data, open_scorer(run, device), table, hop, species, fold_folder(out, fold))
        for fold, run in folds.items()
    ]


def _scored(
    data: ShardSet,
    scorer: Scorer,
    table: TableName | None,
    hop: float | None,
    species: PathLike | Iterable[str] | None,
    folder: PathLike | None,
) -> SideTable:
    name = table or ("calls" if scorer.classes == [ANY_CALL] else "scores")
    predictor = Predictor(scorer, hop, [_OUTPUTS[name]], raw=True, species=species)
    return SideTable.write(data, name, _parts(data, predictor, name), scorer.identity, scorer.learnt, folder)


def _parts(data: ShardSet, predictor: Predictor, name: TableName) -> Iterator[pl.DataFrame]:
    scorer = predictor.scorer
    classes = {given: given for given in predictor.classes}
    if name == "scores" and set(data.classes).isdisjoint(classes):  # another model's names
        classes = _classes(predictor.classes, data, Names(data.manifest.taxonomy), "the model")
    columns = np.isin(predictor.classes, list(classes))
    secondary = dict(data.index["file", "secondary"].iter_rows())
    # Frame scores only ever decide about secondary labels.
    wanted = [(at, file) for at, file in enumerate(secondary) if name != "frames" or secondary[file] or not at]
    recordings = ((file, _audio_at(scorer.sample_rate, data, at)) for at, file in wanted)
    with closing(predictor.run(recordings)) as results:
        for scored in tqdm(results, "annotate", len(wanted), unit="file", disable=None):
            file = scored.outcome.file
            values = scored.outputs[_OUTPUTS[name]]
            rows = [(file, start, end) for start, end in scored.times.tolist()]
            if name == "frames":
                yield _frames(scored, scorer, secondary[file])
            elif name == "embeddings":
                yield embeddings_frame(rows, values)
            elif name == "calls":
                yield scores_frame(rows, values.max(axis=1, keepdims=True), [ANY_CALL])
            else:
                yield scores_frame(rows, values[:, columns], list(classes.values()))


def _audio_at(sample_rate: int, data: ShardSet, recording: int) -> Iterator[np.ndarray]:
    blocks = data.audio(recording)
    stored_rate = data.manifest.sample_rate
    return blocks if stored_rate == sample_rate else resampled(blocks, stored_rate, sample_rate)


def _frames(scored: Scored, scorer: Scorer, labels: list[str]) -> pl.DataFrame:
    """The frames that lie in their own row, not in its context. A label that the model lacks is always kept."""
    frames = scored.outputs["frames"]  # [rows, T, C]
    starts, ends = scored.times.T
    window, row = (samples / scorer.sample_rate for samples in (scorer.window_samples, scorer.row_samples))
    edges = starts[:, None] + np.linspace(0, window, frames.shape[1] + 1) - (window - row) / 2
    first = np.maximum(edges[:, :-1], starts[:, None])
    last = np.minimum(edges[:, 1:], ends[:, None])
    inside = last > first
    parts = [pl.DataFrame(schema=_FRAMES)]
    for label in labels:
        scores = frames[inside][:, scorer.classes.index(label)] if label in scorer.classes else np.ones(inside.sum())
        columns = (scored.outcome.file, first[inside], last[inside], label, scores)
        parts.append(pl.DataFrame(dict(zip(_FRAMES, columns, strict=True)), _FRAMES))
    return pl.concat(parts)


def read_outside(path: Path, data: ShardSet) -> tuple[TableName, pl.DataFrame]:
    names = Names(data.manifest.taxonomy)
    if birdnet.is_results(path):
        results = birdnet.read_results(path, names)
        found = _files(results.files, data, path)
        detections = renamed(results.spans, found, data.index["file"])
        rows = data.index.filter(pl.col("file").is_in(list(found.values())))
        seconds = dict(zip(rows["file"], rows["samples"] / data.manifest.sample_rate, strict=True))
        labels = detections["label"].unique().sort().to_list()
        return "scores", birdnet.as_scores(detections, seconds, list(_classes(labels, data, names, path).values()))
    name: TableName = "scores"
    if path.suffix.lower() == ".parquet" and "embedding" in (table := read_parquet(path)).columns:
        name = "embeddings"
        table = _embeddings(table, path)
    else:
        table = read_scores(path)
        columns = _classes(classes_of(table), data, names, path)
        table = table.select(*KEY_COLUMNS, *(table[given].alias(ours) for given, ours in columns.items()))
    found = _files(table["file"].unique(), data, path)
    return name, table.with_columns(pl.col("file").replace_strict(found, default=None)).drop_nulls("file")


def _files(written: Iterable[str], data: ShardSet, path: Path) -> dict[str, str]:
    found = {name: file for name, file in match_files(written, data.index["file"], str(path)).items() if file}
    if not found:
        raise FastbirdError(f"{path} names none of the recordings of {data.path}, such as {data.index['file'][0]}.")
    if missing := sorted(set(data.index["file"]) - set(found.values())):
        log.warning("%d recordings are not in %s, and have no teacher: %s", len(missing), path, some(missing))
    return found


def _classes(given: list[str], data: ShardSet, names: Names, path: Path | str) -> dict[str, str]:
    """The teacher's names that are classes, with ours. An unlabelled set has none, and keeps them all."""
    found = names.translation(given) if data.classes else dict(zip(given, given, strict=True))
    if not found:
        raise FastbirdError(
            f"None of the names in {path} ({some(given)}) is a class. Shard with --taxonomy, so that names map."
        )
    if len(set(found.values())) < len(found):
        raise FastbirdError(f"{path} has two names for one class. Keep one.")
    return found


def _embeddings(table: pl.DataFrame, path: Path) -> pl.DataFrame:
    try:
        vectors = table["embedding"].cast(pl.List(pl.Float32))
        vectors = vectors.list.to_array(len(vectors[0]))
        table = table.select(*KEY_COLUMNS, vectors)
    except (pl.exceptions.PolarsError, IndexError, TypeError):
        raise FastbirdError(f"{path} needs file, start, end and embedding, a list of numbers of one length.") from None
    if not np.isfinite(vectors.to_numpy()).all():
        raise FastbirdError(f"{path} has embeddings that are missing or not finite.")
    return checked_times(table, str(path))
