"""`evaluate --report`: one HTML page that needs no other file."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import polars as pl
import scipy.signal
import soundfile

from fastbird import metrics
from fastbird.labels.taxonomy import Taxonomy
from fastbird.pictures import line_chart, spectrogram_image
from fastbird.results.sources import CLIP_RATE, clips
from fastbird.results.truth import Aligned

if TYPE_CHECKING:
    from fastbird.results.evaluation import Evaluation

_CONFUSIONS, _ERRORS_OF_A_KIND = 12, 8
_TOP_HZ = 12_000
_TITLES = {
    "roc_auc": "Macro ROC-AUC",
    "cmap": "cmAP",
    "padded_cmap": "Padded cmAP",
    "lrap": "LRAP",
    "top1": "Top-1",
    "row_f1": "Row F1",
}


def render(
    result: "Evaluation",
    aligned: Aligned,
    scores: pl.DataFrame,
    paths: Mapping[str, Path],
    taxonomy: Taxonomy,
    precision: float,
) -> str:
    classes = result.by_class["label"].to_list()
    names = [
        f"{taxonomy[name].common} ({name})" if name in taxonomy and taxonomy[name].common else name for name in classes
    ]
    errors = {
        "Missed: labelled, with the lowest scores": _errors(aligned, scores, classes, names, missed=True),
        "False alarms: not labelled, with the highest scores": _errors(aligned, scores, classes, names, missed=False),
    }
    _add_media([error for found in errors.values() for error in found], paths)
    template = Path(__file__).with_name("report.html.jinja").read_text("utf-8")
    return (
        jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        .from_string(template)
        .render(
            summary=result.summary(),
            headline={_TITLES[name]: value for name, value in result.metrics.items()},
            species=result.by_class.hstack(result.thresholds.drop("label", "positives"))
            .with_columns(label=pl.Series(names))
            .to_dicts(),
            precision=precision,
            curves=[
                _curve(name, *column)
                for name, *column in zip(names, aligned.truth.T, aligned.scores.T, strict=True)
                if column[0].any()
            ],
            confusions=_confusions(aligned, names),
            errors=errors,
            top_khz=_TOP_HZ // 1000,
        )
    )


def _curve(name: str, truth: np.ndarray, scores: np.ndarray) -> str:
    _, hits, detections = metrics.precision_curve(truth, scores)
    recall, precision = hits / len(hits), hits / detections
    # As steps, whose area is the average precision.
    return line_chart(
        name[:38], "recall", np.repeat([*recall, 0], 2)[1:-1].tolist(), np.repeat(precision, 2).tolist(), (0, 1)
    )


def _confusions(aligned: Aligned, names: list[str]) -> list[tuple[str, str, int]]:
    """Rows whose best class is none of their labels, by label and best class."""
    best = metrics.best_classes(aligned.scores)
    rows, labels = aligned.truth.nonzero()
    wrong = ~aligned.truth[rows, best[rows]] & (aligned.scores[rows, best[rows]] > 0)
    pairs, counts = np.unique([labels[wrong], best[rows[wrong]]], axis=1, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:_CONFUSIONS]
    return [(names[pairs[0, at]], names[pairs[1, at]], counts[at]) for at in commonest]


def _errors(
    aligned: Aligned, scores: pl.DataFrame, classes: list[str], names: list[str], missed: bool
) -> list[dict[str, Any]]:
    """The worst of each class first, so that one class does not fill the page."""
    candidates = []
    for number, (truth, values) in enumerate(zip(aligned.truth.T, aligned.scores.T, strict=True)):
        badness = np.where(truth == missed, 1 - values if missed else values, 0)
        worst = np.argpartition(-badness, min(_ERRORS_OF_A_KIND, len(badness)) - 1)[:_ERRORS_OF_A_KIND]
        ranked = enumerate(sorted(worst, key=lambda row: -badness[row]))
        candidates += [(rank, -badness[row], number, int(row)) for rank, row in ranked if badness[row] > 0]
    errors = []
    for _, _, number, row in sorted(sorted(candidates)[:_ERRORS_OF_A_KIND], key=lambda found: found[1]):
        place = aligned.places.row(row, named=True)
        if place["start"] is None:  # by file: the window that gave the file its score
            windows = scores.select("file", "start", "end", score=scores[classes[number]]).filter(file=place["file"])
            place = windows.sort("score").row(-1, named=True)
        labels = [names[at] for at in np.flatnonzero(aligned.truth[row])]
        errors.append(
            place | {"species": names[number], "score": aligned.scores[row, number], "labels": labels, "picture": None}
        )
    return errors


def _add_media(errors: list[dict[str, Any]], paths: Mapping[str, Path]) -> None:
    by_file = defaultdict(list)
    for error in errors:
        by_file[error["file"]].append(error)
    for file in by_file.keys() & paths.keys():
        for at, samples in clips(paths[file], [(error["start"], error["end"]) for error in by_file[file]]):
            samples = np.pad(samples, (0, max(0, 2048 - len(samples)))) / max(np.abs(samples).max(initial=0), 1e-9)
            frequencies, _, power = scipy.signal.spectrogram(samples, CLIP_RATE, "hann", 1024, 512)
            picture, sound = io.BytesIO(), io.BytesIO()
            spectrogram_image(np.log(power[frequencies <= _TOP_HZ] + 1e-16), (480, 200)).save(
                picture, "JPEG", quality=85
            )
            soundfile.write(sound, 0.7 * samples, CLIP_RATE, format="MP3")
            by_file[file][at] |= {
                name: base64.b64encode(part.getvalue()).decode()
                for name, part in (("picture", picture), ("sound", sound))
            }
