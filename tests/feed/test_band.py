"""What the model can hear."""

import re
from pathlib import Path

import pytest

import fastbird
from fastbird import FastbirdError
from tests.helpers import job_of, tone, train, write_audio

BOXES = "Begin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)\tSpecies\n1\t2\t{}\t{}\tcaller\n"


def shard_with_box(low_hz, high_hz, **options):
    write_audio("audio/a.wav", tone(10, rate=192_000), 192_000)
    Path("a.txt").write_text(BOXES.format(low_hz, high_hz))
    return fastbird.shard("audio", labels="a.txt", workers=1, **options)


def test_calls_above_the_sets_range_are_refused_with_a_rate_that_holds_them():
    with pytest.raises(FastbirdError, match="--sample-rate") as refusal:
        shard_with_box(40_000, 60_000)
    rate = int(re.search(r"--sample-rate (\d+)", str(refusal.value))[1])
    assert rate >= 120_000 and len(shard_with_box(40_000, 60_000, sample_rate=rate)) == 1


@pytest.mark.parametrize(
    ("box", "setting"), [((5, 15), {"frontend.f_min": 50}), ((9e3, 12e3), {"frontend.f_max": 8e3})]
)
def test_calls_outside_the_front_ends_range_are_refused_with_settings_that_hold_them(box, setting):
    data = shard_with_box(*box)
    with pytest.raises(FastbirdError, match="outside") as refusal:
        job_of(data, setting, fold=None)
    remedy = {key: int(value) for key, value in re.findall(r"--set (\S+)=(\d+)", str(refusal.value))}
    assert job_of(data, remedy, fold=None).steps


def test_audio_of_too_low_a_rate_is_skipped_unless_the_model_trained_on_such(model):
    for rate in (8000, 22_050):
        write_audio(f"audio/{rate}.wav", tone(5, rate=rate), rate)
    ledger = fastbird.predict("audio", model).files
    assert ledger["file", "status"].rows() == [("22050.wav", "analysed"), ("8000.wav", "skipped")]
    assert "too low" in ledger["problem"][1]
    for species, hz in (("a", 500), ("b", 900)):
        write_audio(f"low/{species}/1.wav", tone(5, hz, rate=8000), 8000)
    run = train(fastbird.shard("low", workers=1), epochs=1)
    assert fastbird.predict("audio", run.path).files["status"].to_list() == ["analysed"] * 2
