"""`evaluate --report`: one HTML page that needs no other file."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np
import polars as pl
import scipy.signal
import soundfile

from fastbird import metrics
from fastbird.analysis.clips import CLIP_RATE, ScoredAudio, clips
from fastbird.analysis.truth import Aligned
from fastbird.files.pictures import line_chart, spectrogram_image
from fastbird.labels.taxonomy import Taxonomy

if TYPE_CHECKING:
    from fastbird.analysis.evaluate import Evaluation

_CONFUSIONS = 12
_ERRORS_OF_A_KIND = 8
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
    audio: Mapping[str, ScoredAudio],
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
    _add_media([error for found in errors.values() for error in found], audio)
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
            curves=[_curve(name, *aligned.of_class(at)) for at, name in enumerate(names) if aligned.truth[:, at].any()],
            confusions=_confusions(aligned, names),
            errors=errors,
            top_khz=_TOP_HZ // 1000,
        )
    )


def _curve(name: str, truth: np.ndarray, scores: np.ndarray) -> str:
    _, hits, detections = metrics.precision_curve(truth, scores)
    recall = hits / len(hits)
    precision = hits / detections
    # As steps, whose area is the average precision.
    return line_chart(
        name[:38], "recall", np.repeat([*recall, 0], 2)[1:-1].tolist(), np.repeat(precision, 2).tolist(), (0, 1)
    )


def _confusions(aligned: Aligned, names: list[str]) -> list[tuple[str, str, int]]:
    """Rows whose best class is none of their labels, by label and best class."""
    best = metrics.best_classes(metrics.without_unknown(aligned.scores, aligned.known))
    rows, labels = aligned.truth.nonzero()
    wrong = ~aligned.truth[rows, best[rows]] & (aligned.scores[rows, best[rows]] > 0)
    pairs, counts = np.unique([labels[wrong], best[rows[wrong]]], axis=1, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:_CONFUSIONS]
    return [(names[pairs[0, at]], names[pairs[1, at]], counts[at]) for at in commonest]


class _Candidate(NamedTuple):
    rank_in_class: int
    rightness: float
    class_number: int
    row: int


def _errors(
    aligned: Aligned, scores: pl.DataFrame, classes: list[str], names: list[str], missed: bool
) -> list[dict[str, Any]]:
    """The worst misses or false alarms. Each class's worst comes before any second, so that none fills the page."""
    candidates = [each for number in range(len(classes)) for each in _worst_of_class(aligned, number, missed)]
    chosen = sorted(candidates)[:_ERRORS_OF_A_KIND]
    errors = []
    for _, _, number, row in sorted(chosen, key=lambda each: each.rightness):
        place = aligned.places.row(row, named=True)
        if place["start"] is None:
            place = _best_window(scores, place["file"], classes[number])
        labels = [names[at] for at in np.flatnonzero(aligned.truth[row])]
        facts = {"species": names[number], "score": aligned.scores[row, number], "labels": labels, "picture": None}
        errors.append(place | facts)
    return errors


def _worst_of_class(aligned: Aligned, number: int, missed: bool) -> list[_Candidate]:
    scores = aligned.scores[:, number]
    is_of_this_kind = (aligned.truth[:, number] == missed) & aligned.known[:, number]
    wrongness = np.where(is_of_this_kind, 1 - scores if missed else scores, 0)
    count = min(_ERRORS_OF_A_KIND, len(wrongness))
    worst_rows = np.argpartition(-wrongness, count - 1)[:count]
    ranked = sorted(worst_rows, key=lambda row: -wrongness[row])
    return [
        _Candidate(rank, -wrongness[row], number, int(row)) for rank, row in enumerate(ranked) if wrongness[row] > 0
    ]


def _best_window(scores: pl.DataFrame, file: str, label: str) -> dict[str, Any]:
    """The window that gave a file its score for a class."""
    windows = scores.select("file", "start", "end", score=scores[label]).filter(file=file)
    return windows.sort("score").row(-1, named=True)


def _add_media(errors: list[dict[str, Any]], audio: Mapping[str, ScoredAudio]) -> None:
    by_file = defaultdict(list)
    for error in errors:
        by_file[error["file"]].append(error)
    for file in (file for file in by_file if file in audio and audio[file].is_as_scored()):
        for at, samples in clips(audio[file], [(error["start"], error["end"]) for error in by_file[file]]):
            samples = np.pad(samples, (0, max(0, 2048 - len(samples)))) / max(np.abs(samples).max(initial=0), 1e-9)
            frequencies, _, power = scipy.signal.spectrogram(samples, CLIP_RATE, "hann", 1024, 512)
            picture = io.BytesIO()
            sound = io.BytesIO()
            spectrogram_image(np.log(power[frequencies <= _TOP_HZ] + 1e-16), (480, 200)).save(
                picture, "JPEG", quality=85
            )
            soundfile.write(sound, 0.7 * samples, CLIP_RATE, format="MP3")
            by_file[file][at] |= {
                name: base64.b64encode(part.getvalue()).decode()
                for name, part in (("picture", picture), ("sound", sound))
            }
