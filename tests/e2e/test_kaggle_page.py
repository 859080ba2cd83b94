"""docs/kaggle.md, from read-only input in the layout of 2026 to a submission."""

from pathlib import Path

import numpy as np
import polars as pl

import fastbird
from fastbird.cli.made_up_calls import SPECIES, recording, write_training_set, write_wav
from tests.helpers import ROOT, folder_bytes, job_of
from tests.pages import run_page

DATA = Path("input/birdclef-2026")
CLASSES = ["47158son01", *SPECIES]  # the first is heard only in soundscapes


def write_input():
    for seed, year in enumerate((2023, 2025, 2026)):
        folder = Path(f"input/birdclef-{year}")
        write_training_set(folder, per_species=5 if year == 2026 else 2, seed=seed)
        (folder / "train_metadata.csv").rename(folder / "train.csv")
    taxa = {"primary_label": CLASSES, "scientific_name": [f"Avis {name}" for name in CLASSES], "class_name": "Aves"}
    pl.DataFrame(taxa).write_csv(DATA / "taxonomy.csv")
    random = np.random.default_rng(0)
    labels = ["filename,start,end,primary_label"]
    for number, species in enumerate(SPECIES):
        name = f"BC2026_Train_{number:04d}_S{number:02d}_20211231_201500.wav"
        write_wav(DATA / "train_soundscapes" / name, recording([(species, 1)], 10, random))
        if number < 3:
            labels += [f"{name},00:00:00,00:00:05,{species}", f"{name},00:00:05,00:00:10,47158son01"]
    (DATA / "train_soundscapes_labels.csv").write_text("\n".join(labels))
    test = "BC2026_Test_0001_S05_20250227_010002"
    write_wav(DATA / "test_soundscapes" / f"{test}.wav", recording([("riser", 7)], 20, random))
    rows = {"row_id": [f"{test}_{end}" for end in (5, 10, 15, 20)]} | dict.fromkeys(CLASSES, 0.1)
    pl.DataFrame(rows).write_csv(DATA / "sample_submission.csv")
    for path in Path("input").rglob("*"):
        path.chmod(0o555 if path.is_dir() else 0o444)


def test_the_page_goes_from_read_only_input_to_a_submission(monkeypatch):
    monkeypatch.setattr("fastbird.exporting.kaggle_bundle.download_wheels", lambda folder: None)
    write_input()
    before = folder_bytes("input")
    run_page(ROOT / "docs" / "kaggle.md")
    assert folder_bytes("input") == before

    earlier_year = set(fastbird.ShardSet("shards/2025").index["audio_hash"])
    focal = fastbird.ShardSet("shards/focal").index
    for fold in range(5):
        run = fastbird.Run(f"runs/round1/fold{fold}")
        assert run.learnt >= earlier_year and run.learnt.isdisjoint(focal.filter(fold=fold)["audio_hash"])
    assert fastbird.evaluate("runs/round1").rows == len(focal)
    options = {"unlabelled": "shards/soundscapes", "tables": "pseudo0", "validate": "shards/labelled"}
    job = job_of("shards/focal", recipe="noisy-student-large", **options)
    drawn = job.sources.pool.index["file"].gather(job.plan.soundscapes.at(np.arange(20))[0])
    assert job.leaked == 3  # the teachers trained on them
    assert set(drawn.str.slice(13, 4)) == {"0003", "0004"}
    submission, sample = pl.read_csv("submission.csv"), pl.read_csv(DATA / "sample_submission.csv")
    assert submission.columns == sample.columns and submission["row_id"].equals(sample["row_id"])
    assert submission["riser"].n_unique() == 4
