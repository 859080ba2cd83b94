"""`annotate`: write a side table for a shard set, from a model of ours or from an outside teacher's results."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import get_args

import numpy as np
import polars as pl
from tqdm import tqdm

from fastbird.errors import FastbirdError
from fastbird.folders import PathLike
from fastbird.inference.predictor import Predictor, Scored
from fastbird.inference.scorer import Scorer
from fastbird.labels.metadata import ANY_CALL
from fastbird.scores import embeddings_frame, learnt_path, scores_frame
from fastbird.scoring.outside import read_outside
from fastbird.scoring.scorers import open_scorer
from fastbird.shards.shardset import ShardSet
from fastbird.shards.side_tables import SideTable, TableName

_OUTPUTS = {"calls": "probabilities", "scores": "probabilities", "frames": "frames", "embeddings": "embeddings"}
_FRAMES = {"file": pl.String, "start": pl.Float64, "end": pl.Float64, "label": pl.String, "score": pl.Float32}


def annotate(
    shards: PathLike,
    *,
    model: PathLike | Scorer | None = None,
    source: PathLike | None = None,
    table: TableName | None = None,
    hop: float | None = None,
    device: str | None = None,
) -> SideTable:
    """Score a shard set with a `model` or a run, or take `source`: scores, BirdNET's results, or embeddings.

    The table replaces an earlier one of its name. By default a no-call detector writes `calls`, and any other
    model `scores`.
    """
    data = ShardSet.find(shards)
    if table not in (None, *get_args(TableName)):
        raise FastbirdError(f"--table must be one of {', '.join(get_args(TableName))}; not {table!r}.")
    if source is not None and model is None and (table, hop, device) == (None, None, None):
        name, rows = read_outside(Path(source), data)
        listing = learnt_path(Path(source).resolve())
        learnt = listing.read_text().split() if listing.is_file() else []
        return SideTable.write(data, name, [rows], Path(source).name, learnt)
    if source is not None or model is None:
        raise FastbirdError("Give either --model, or --from with no other option.")
    scorer = open_scorer(model, device)
    if scorer.sample_rate != data.manifest.sample_rate:
        raise FastbirdError(f"The model is at {scorer.sample_rate} Hz. Shard with --sample-rate {scorer.sample_rate}.")
    name = table or ("calls" if scorer.classes == [ANY_CALL] else "scores")
    return SideTable.write(data, name, _parts(data, scorer, name, hop), scorer.identity, scorer.learnt)


def _parts(data: ShardSet, scorer: Scorer, name: TableName, hop: float | None) -> Iterator[pl.DataFrame]:
    secondary = dict(data.index["file", "secondary"].iter_rows())
    # Frame scores only ever decide about secondary labels.
    wanted = [(at, file) for at, file in enumerate(secondary) if name != "frames" or secondary[file] or not at]
    predictor = Predictor(scorer, hop, [_OUTPUTS[name]], raw=True)
    with closing(predictor.run((file, data.audio(at)) for at, file in wanted)) as results:
        for scored in tqdm(results, "annotate", len(wanted), unit="file", disable=None):
            file, values = scored.outcome.file, scored.outputs[_OUTPUTS[name]]
            rows = [(file, start, end) for start, end in scored.times.tolist()]
            if name == "frames":
                yield _frames(scored, scorer, secondary[file])
            elif name == "embeddings":
                yield embeddings_frame(rows, values)
            elif name == "calls":
                yield scores_frame(rows, values.max(axis=1, keepdims=True), [ANY_CALL])
            else:
                yield scores_frame(rows, values, scorer.classes)


def _frames(scored: Scored, scorer: Scorer, labels: list[str]) -> pl.DataFrame:
    """The frames that lie in their own row, not in its context. A label that the model lacks is always kept."""
    frames, (starts, ends) = scored.outputs["frames"], scored.times.T  # [rows, T, C]
    window, row = (samples / scorer.sample_rate for samples in (scorer.window_samples, scorer.row_samples))
    edges = starts[:, None] + np.linspace(0, window, frames.shape[1] + 1) - (window - row) / 2
    first, last = np.maximum(edges[:, :-1], starts[:, None]), np.minimum(edges[:, 1:], ends[:, None])
    inside, parts = last > first, [pl.DataFrame(schema=_FRAMES)]
    for label in labels:
        scores = frames[inside][:, scorer.classes.index(label)] if label in scorer.classes else np.ones(inside.sum())
        columns = (scored.outcome.file, first[inside], last[inside], label, scores)
        parts.append(pl.DataFrame(dict(zip(_FRAMES, columns, strict=True)), _FRAMES))
    return pl.concat(parts)
