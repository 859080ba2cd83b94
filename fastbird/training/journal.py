"""A run's figures: the progress bar, JSON lines, TensorBoard and a picture of the curves."""

import json
import logging
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from fastbird.files.folders import write_bytes
from fastbird.files.pictures import charts_file, line_chart
from fastbird.files.runs import METRICS
from fastbird.recipe.schema import Recipe

log = logging.getLogger(__name__)

_CURVES = {"loss": "Training loss", "roc_auc": "Validation ROC-AUC", "cmap": "Validation cmAP"}
_BAR = "{percentage:3.0f}%|{bar}| {n}/{total} steps, {remaining} left{postfix}"


@dataclass
class Tally:
    """Sums over some steps."""

    steps: int = 0
    loss: float = 0.0
    seconds: float = 0.0
    waited: float = 0.0  # seconds spent waiting for data

    def figures(self, batch_size: int) -> dict[str, float]:
        return {
            "loss": self.loss / self.steps,
            "rows_per_s": self.steps * batch_size / self.seconds,
            "data_wait": self.waited / self.seconds,
        }


class Journal:
    """Writes a run's figures as it goes. On resuming, what was written after the checkpoint is taken back."""

    def __init__(self, folder: Path, steps: int, recipe: Recipe, done: int, saved: dict[str, Any] | None) -> None:
        self._path = folder / METRICS
        self._batch_size = recipe.batch_size
        self._metric = recipe.validation.metric if recipe.validation.keep == "last" else recipe.validation.keep
        self.epochs: list[dict[str, Any]] = saved["epochs"] if saved else []
        self._epoch = Tally(**saved["epoch"]) if saved else Tally()
        self._done = done
        self._steps = steps
        self._started = time.monotonic()
        self._done_at_start = done
        write_bytes(self._path, "".join(json.dumps(record) + "\n" for record in self.epochs).encode())
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1)
        self._bar = tqdm(total=steps, initial=done, bar_format=_BAR, smoothing=0.05, disable=None)

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "epoch": asdict(self._epoch)}

    def add(self, recent: Tally) -> None:
        self._epoch = Tally(**{name: total + getattr(recent, name) for name, total in asdict(self._epoch).items()})
        self._done += recent.steps
        self._bar.set_postfix_str(_describe(recent.figures(self._batch_size)), refresh=False)
        self._bar.update(recent.steps)

    def end_epoch(self, epoch: int, validation: dict[str, float | None]) -> None:
        figures = self._epoch.figures(self._batch_size)
        self.epochs.append({"epoch": epoch, "step": self._done} | figures | validation)
        self._epoch = Tally()
        with self._path.open("a") as lines:
            lines.write(json.dumps(self.epochs[-1]) + "\n")
        for group, values in (("train", figures), ("validation", validation)):
            for name, value in values.items():
                if value is not None:
                    self._board.add_scalar(f"{group}/{name}", value, self._done)
        self._draw()
        pace = (time.monotonic() - self._started) / (self._done - self._done_at_start)
        shown = validation.get(self._metric)
        score = "" if shown is None else f", validation {self._metric} {shown:.3f}"
        left = tqdm.format_interval(pace * (self._steps - self._done))
        log.info("Epoch %d: %s%s, %s left", epoch, _describe(figures), score, left)

    def close(self) -> None:
        self._bar.close()
        self._board.close()

    def _draw(self) -> None:
        charts = []
        for name, title in _CURVES.items():
            if points := [(record["epoch"], record[name]) for record in self.epochs if record.get(name) is not None]:
                charts.append(line_chart(title, "epoch", [x for x, _ in points], [y for _, y in points]))
        write_bytes(self._path.with_name("curves.svg"), charts_file(charts).encode())


def _describe(figures: dict[str, float]) -> str:
    return "loss {loss:.4f}, {rows_per_s:,.1f} rows/s, {data_wait:.0%} waiting for data".format(**figures)
