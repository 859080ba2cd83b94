import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastbird
from fastbird import FastbirdError
from fastbird.shards.provenance import entries_of, were_learnt
from tests.helpers import RATE, job_of, tone, train, write_audio

SPELLINGS = ["XC{}.ogg", "owl/xc{}.mp3", "XC{} - Tawny Owl - Strix aluco.mp3", "owl_XC{}_0.wav"]
catalogued = st.tuples(st.sampled_from(SPELLINGS), st.integers(1, 30))


def index_of(files, year):
    rows = [(file, None, f"{year}-{at}", RATE) for at, file in enumerate(files)]
    schema = dict.fromkeys(["file", "catalogue", "audio_hash"], pl.String) | {"samples": pl.Int64}
    return pl.DataFrame(rows, schema, orient="row")


def learnt_among(later, earlier):
    return were_learnt(index_of(later, 2022), entries_of(index_of(earlier, 2021), RATE)).tolist()


@given(st.lists(catalogued, min_size=1), st.lists(catalogued, min_size=1))
def test_a_recording_is_known_by_its_number_however_it_is_named(earlier, later):
    names = [[spelling.format(number) for spelling, number in year] for year in (later, earlier)]
    assert learnt_among(*names) == [number in {known for _, known in earlier} for _, number in later]


@given(st.sets(st.integers(0, 12), min_size=1), st.sets(st.integers(0, 12), min_size=1))
def test_a_clip_and_its_source_are_one_recording_either_way(clipped, whole):
    clips = [f"owl/Positive/0.912_3_night_{number}_5.0s_10.0s.wav" for number in clipped]
    sources = [f"site/night_{number}.WAV" for number in whole]
    assert learnt_among(sources, clips) == [number in clipped for number in whole]
    assert learnt_among(clips, sources) == [number in whole for number in clipped]


def test_names_that_only_look_alike_are_other_recordings():
    later = ["iNat12.ogg", "XC120.ogg", "XC12_2024-05-02_05-00.wav", "XC01_0002.wav", "owl/1.wav"]
    assert not any(learnt_among(later, ["XC12.ogg", "XC01_0001.wav", "owl/1.wav"]))


def year(name, seconds, numbers):
    for number in numbers:
        write_audio(f"{name}/{'ab'[number % 2]}/XC{number}.wav", tone(seconds, 500 + 50 * number))
    return fastbird.shard(name, workers=1)


@pytest.mark.parametrize("stored_with_hashes_alone", [False, True])
def test_what_an_ancestor_learnt_at_another_length_does_not_validate(stored_with_hashes_alone):
    earlier, later = year("2021", 1, range(1, 11)), year("2022", 2, range(1, 31))
    parent = train(earlier, fold=None, epochs=1, out="parent")
    if stored_with_hashes_alone:
        Path("parent/learnt.txt").write_text("\n".join(earlier.index["audio_hash"]) + "\n")
    validating = []
    for fold in range(5):
        validating += later.index["file"].gather(job_of(later, init=parent.path, fold=fold).validation).to_list()
    assert sorted(int(file[4:-4]) for file in validating) == list(range(11, 31))


def test_evaluate_leaves_out_what_the_model_trained_on(corpus, shards, model, caplog):
    renamed = shards.index.with_row_index().with_columns(name=pl.format("{}.wav", "index"))
    Path("audio").mkdir()
    for file, name in renamed["file", "name"].rows():
        shutil.copy(corpus / "train_audio" / file, Path("audio", name))
    fastbird.predict("audio", model, out="s.csv")
    truth = renamed.select(file="name", label="primary")
    trained = renamed.filter(pl.col("fold") != 0)

    found = fastbird.evaluate("s.csv", truth)
    assert found.trained_on == sorted(trained["name"]) and found.rows == len(shards) - trained.height
    assert f"Leaving out {trained.height} of the {len(shards)} labelled files" in caplog.text
    assert json.dumps(found.summary())
    assert fastbird.evaluate("s.csv", truth, keep_trained=True).rows == len(shards)
    with pytest.raises(FastbirdError, match="--keep-trained"):
        fastbird.evaluate("s.csv", trained.select(file="name", label="primary"))


@pytest.mark.parametrize("name", ["0.900_1_siteA__7_0.0s_5.0s.wav", "XC7.wav"])
def test_evaluate_knows_a_source_by_its_whole_path_and_a_number_by_the_labels(name):
    write_audio(f"learnt/a/{name}", tone(1))
    write_audio("learnt/b/other.wav", tone(1, 900))
    run = train(fastbird.shard("learnt", workers=1), epochs=1, fold=None)
    for number in (7, 8):
        write_audio(f"season/siteA/{number}.wav", tone(2, 100 * number))
    fastbird.predict("season/siteA", run.path, out="s.csv")
    truth = pl.DataFrame({"file": ["7.wav", "8.wav"], "label": "a", "url": ["https://xeno-canto.org/7", None]})
    assert fastbird.evaluate("s.csv", truth).trained_on == ["7.wav"]
