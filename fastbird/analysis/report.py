"""`evaluate --report`: one HTML page that needs no other file."""

import io
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl
import scipy.signal
import soundfile
import soxr

from fastbird import metrics
from fastbird.analysis.clips import ScoredAudio, clip_rate, clips
from fastbird.analysis.pages import data_address, image_address, render_page, shown_name
from fastbird.analysis.truth import Aligned
from fastbird.files.pictures import Box, line_chart, spectrogram_chart, spectrogram_image
from fastbird.files.scored_with import ScoredWith
from fastbird.labels.taxonomy import Taxonomy

if TYPE_CHECKING:
    from fastbird.analysis.evaluate import Evaluation

_CONFUSIONS = 12
_ERRORS_OF_A_KIND = 8
_PICTURE_SIZE = 480, 280
_SOUND_RATE = 48_000
_TITLES = {
    "roc_auc": "Macro ROC-AUC",
    "cmap": "cmAP",
    "padded_cmap": "Padded cmAP",
    "lrap": "LRAP",
    "top1": "Top-1",
    "row_f1": "Row F1",
}


class Evidence(NamedTuple):
    """What lets a reader see and hear an error."""

    audio: Mapping[str, ScoredAudio]
    model: ScoredWith
    boxes: pl.DataFrame | None  # file, start, end, label, low_hz, high_hz


def render(
    result: "Evaluation",
    aligned: Aligned,
    scores: pl.DataFrame,
    evidence: Evidence,
    taxonomy: Taxonomy,
    threshold: float,
    precision: float,
) -> str:
    classes = result.by_class["label"].to_list()
    names = [shown_name(name, taxonomy) for name in classes]
    is_wrong = ((aligned.scores >= np.float32(threshold)) != aligned.truth) & aligned.known
    missed = is_wrong & aligned.truth
    false_alarms = is_wrong & ~aligned.truth
    errors = {
        f"Missed: labelled, and under {threshold:g}": _errors(aligned, scores, classes, names, missed),
        f"False alarms: not labelled, and {threshold:g} or more": _errors(
            aligned, scores, classes, names, false_alarms
        ),
    }
    _add_media([error for found in errors.values() for error in found], evidence)
    counts = {"missed": missed.sum(axis=0), "false_alarms": false_alarms.sum(axis=0)}
    species = result.by_class.hstack(result.thresholds.drop("label", "positives", strict=False))
    return render_page(
        "report.html.jinja",
        model=evidence.model.name,
        summary=result.summary(),
        is_review=result.level == "clip",
        headline={_TITLES[name]: value for name, value in result.metrics.items() if name != "lrap" or len(classes) > 1},
        species=species.with_columns(label=pl.Series(names), **counts).to_dicts(),
        threshold=threshold,
        precision=precision,
        curves=[_curve(name, *aligned.of_class(at)) for at, name in enumerate(names) if aligned.truth[:, at].any()],
        confusions=_confusions(aligned, names),
        errors=errors,
        slowdown=_slowdown(evidence.model),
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
    aligned: Aligned, scores: pl.DataFrame, classes: list[str], names: list[str], is_error: np.ndarray
) -> list[dict[str, Any]]:
    """The worst misses or false alarms. Each class's worst comes before any second, so that none fills the page."""
    candidates = [
        each for number in range(len(classes)) for each in _worst_of_class(aligned, number, is_error[:, number])
    ]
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


def _worst_of_class(aligned: Aligned, number: int, is_error: np.ndarray) -> list[_Candidate]:
    scores = aligned.scores[:, number]
    wrongness = np.where(is_error, np.abs(aligned.truth[:, number] - scores), 0)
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


def _add_media(errors: list[dict[str, Any]], evidence: Evidence) -> None:
    by_file = defaultdict(list)
    for error in errors:
        by_file[error["file"]].append(error)
    audio = evidence.audio
    rate = clip_rate(evidence.model)
    for file in (file for file in by_file if file in audio and audio[file].is_as_scored()):
        for at, samples in clips(audio[file], [(error["start"], error["end"]) for error in by_file[file]], rate):
            error = by_file[file][at]
            samples = samples / max(np.abs(samples).max(initial=0), 1e-9)
            error["picture"] = _picture(samples, file, error["start"], evidence)
            sound = io.BytesIO()
            slowed = soxr.resample(samples, rate / _slowdown(evidence.model), _SOUND_RATE)
            soundfile.write(sound, 0.7 * slowed, _SOUND_RATE, format="MP3")
            error["sound"] = data_address(sound.getvalue(), "audio/mpeg")


def _slowdown(model: ScoredWith) -> int:
    """Ultrasound is played as a time-expansion detector plays it."""
    return 10 if model.high_hz > _SOUND_RATE / 2 else 1


def _picture(samples: np.ndarray, file: str, start: float, evidence: Evidence) -> str:
    band = evidence.model.low_hz, evidence.model.high_hz
    rate = 2 * band[1]
    samples = soxr.resample(samples, clip_rate(evidence.model), rate)
    samples = np.pad(samples, (0, max(0, 64 - len(samples))))
    # Frames about as long as there are frames resolve time and frequency alike.
    length = int(np.clip(2 ** round(np.log2(2 * np.sqrt(len(samples)))), 32, 4096))
    frequencies, _, power = scipy.signal.spectrogram(samples, rate, "hann", length, 3 * length // 4, 4 * length)
    image = spectrogram_image(np.log(power[frequencies >= band[0]] + 1e-16), _PICTURE_SIZE)
    seconds = start, start + len(samples) / rate
    boxes = []
    if evidence.boxes is not None:
        inside = evidence.boxes.filter(pl.col("start") < seconds[1], pl.col("end") > start, file=file)
        boxes = [
            Box(row["label"], (row["start"], row["end"]), (row["low_hz"] or 0, row["high_hz"] or band[1]))
            for row in inside.to_dicts()
        ]
    return spectrogram_chart(image_address(image, "jpeg"), seconds, band, boxes)
