import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch

import fastbird
from fastbird.batch import Batch
from fastbird.feed.crop_ranges import whole
from fastbird.feed.loader import Feed
from fastbird.feed.plan import CropPlan, Draws
from fastbird.feed.pool import Pool
from fastbird.feed.targets import Targets
from fastbird.models.scorer import Scorer
from fastbird.network.classifier import build_classifier
from fastbird.recipe.schema import TargetsSpec
from fastbird.training.job import Job
from fastbird.training.options import Options

ROOT = Path(__file__).parent.parent
RATE = 32_000
CPU = torch.device("cpu")
TINY = {
    "epochs": 2,
    "batch_size": 8,
    "network.arch": "timm/test_resnet",
    "network.pretrained": False,
    "frontend.n_fft": 512,
    "frontend.hop": 2048,
    "frontend.n_mels": 32,
}
TINY_FLAGS = [flag for key, value in TINY.items() for flag in ("--set", f"{key}={str(value).lower()}")]


def tone(seconds, hz=1000, level=0.5, rate=RATE):
    return (level * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def write_audio(path, samples, rate=RATE, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


def flip_bit(path, offset):
    content = bytearray(Path(path).read_bytes())
    content[offset] ^= 0x10
    Path(path).write_bytes(content)


def folder_bytes(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def environment(**variables):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])} | variables


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def feed_of(data, loader="cpu", device=CPU):
    pool = Pool([data])
    return Feed(pool, Targets(pool, ["main"], data.classes, TargetsSpec()), device, loader)


def plan_of(data, window, batch_size, seed=0):
    return plan_over(data.index["samples"].to_numpy(), window, batch_size, seed)


def plan_over(samples, window, batch_size, seed=0):
    return CropPlan(Draws(whole(np.arange(len(samples)), samples, window), seed), window, batch_size)


def network_of(arch="rexnet150", classes=3, *starting_weights, **overrides):
    recipe = fastbird.load_recipe(overrides={"network.arch": arch} | overrides)
    return build_classifier(recipe, classes, *starting_weights)


def tiny_but_for(options):
    return {key: value for key, value in TINY.items() if key.removeprefix("network.") not in options}


def train(shards, overrides=None, **options):
    return fastbird.train(shards, overrides=tiny_but_for(options) | (overrides or {}), **{"device": "cpu"} | options)


def job_of(shards, overrides=None, **options):
    return Job(shards, Options(overrides=tiny_but_for(options) | (overrides or {}), **options))


def results_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


class Peak(Scorer):
    """Scores a window by its loudest sample."""

    classes, sample_rate, window_samples, identity = ["peak"], RATE, 5 * RATE, "peak"

    def outputs(self, windows):
        return {"probabilities": np.abs(windows).max(axis=1, keepdims=True)}


def batch_of(inputs, targets, **fields):
    rows = len(inputs)
    plain = Batch(
        inputs,
        targets,
        torch.ones_like(targets),
        torch.zeros(rows, dtype=torch.int64),
        torch.ones(rows, dtype=torch.bool),
    )
    return plain._replace(**fields)
