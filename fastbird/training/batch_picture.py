"""A picture of a few rows as the network hears them, with every transform applied."""

from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from fastbird.feed.loader import Feed
from fastbird.files.folders import atomic
from fastbird.files.pictures import spectrogram_image
from fastbird.network.frontend import Frontend
from fastbird.training.build import build_stages
from fastbird.training.job import Job
from fastbird.training.world import World

_COLUMNS = 2
_ROWS = 4
_WIDTH = 480
_HEIGHT = 128
_CAPTION = 22


@torch.no_grad()
def draw_batch(job: Job, feed: Feed, world: World, folder: Path) -> None:
    world.seed(job.options.seed)
    batch = feed.load(replace(job.plan, batch_size=_COLUMNS * _ROWS).crops(0))
    # A probe hears the waveform, of which the recipe's front end gives a picture.
    for stage in build_stages(job, Frontend(job.recipe).to(world.device)):
        batch = stage.transform(batch) if stage.p else batch
    sheet = Image.new("RGB", (_COLUMNS * (_WIDTH + 4), _ROWS * (_HEIGHT + _CAPTION)), "white")
    for number, (levels, targets) in enumerate(
        zip(batch.inputs.cpu().numpy(), batch.targets.cpu().numpy(), strict=True)
    ):
        left = number % _COLUMNS * (_WIDTH + 4)
        top = number // _COLUMNS * (_HEIGHT + _CAPTION)
        sheet.paste(spectrogram_image(levels, (_WIDTH, _HEIGHT)), (left, top + _CAPTION))
        strongest = [f"{job.classes[at][:20]} {targets[at]:.2f}" for at in (-targets).argsort()[:4] if targets[at]]
        ImageDraw.Draw(sheet).text((left + 2, top + 6), ", ".join(strongest) or "no label", "black", font_size=12)
    with atomic(folder / "batch.png") as scratch:
        sheet.save(scratch, "PNG")
