"""A run folder: what defines it, and reading it."""

import hashlib
import logging
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import polars as pl
import safetensors.torch
from pydantic import Field
from torch import nn

from fastbird.devices.toolchain import choose_device
from fastbird.errors import FastbirdError
from fastbird.files.folders import MANIFEST, Manifest, PathLike, Record, inside
from fastbird.files.learnt import LEARNT, parse_learnt
from fastbird.files.runs import CHECKPOINT, DEFAULT_RUNS, METRICS, OUT_OF_FOLD, RUN_FORMAT_VERSION, SETUP, WEIGHTS
from fastbird.models.checkpoint import for_scoring, load_checkpoint
from fastbird.models.embedder_record import StoredEmbedder
from fastbird.models.network_scorer import NetworkScorer
from fastbird.network.classifier import Classifier, build_classifier
from fastbird.network.probe import ProbeSize
from fastbird.recipe.load import differences
from fastbird.recipe.schema import Recipe, ValidationSpec
from fastbird.shards.provenance import completed
from fastbird.shards.shardset import DEFAULT_ROOT, ShardSet

if TYPE_CHECKING:
    from fastbird.models.embedder import Embedder

log = logging.getLogger(__name__)

# Inputs that a run of format 1 did not record, and so cannot be told apart by.
OWN_CODE = "own code or settings"
OWN_STATE = "own starting weights or state"
TAXONOMY = "taxonomy"
SINCE_FORMAT_2 = {OWN_CODE, OWN_STATE, TAXONOMY}


class Identity(Record):
    """All that makes two commands the same run."""

    recipe: Recipe
    fold: int | None
    seed: int
    inputs: dict[str, str]  # checksums of the shard sets, side tables and weights; names of parts from Python

    def default_folder(self) -> Path:
        digest = hashlib.sha256(self._deciding().model_dump_json(exclude_defaults=True).encode()).hexdigest()[:8]
        arch = re.sub(r"\W+", "-", self.recipe.network.arch)
        return DEFAULT_RUNS / f"{arch}-{'all' if self.fold is None else f'fold{self.fold}'}-{digest}"

    def _deciding(self) -> "Identity":
        """Without the recipe's keys that change no result."""
        validation = self.recipe.validation.model_copy(update={"metric": ValidationSpec().metric})
        recipe = self.recipe.model_copy(update={"needs_init": False, "validation": validation})
        return self.model_copy(update={"recipe": recipe})

    def without(self, inputs: Collection[str]) -> "Identity":
        return self.model_copy(update={"inputs": {key: self.inputs[key] for key in self.inputs if key not in inputs}})

    def require_same(self, stored: "Identity", folder: Path) -> None:
        ours = self.without(SINCE_FORMAT_2 - stored.inputs.keys())._deciding()
        stored = stored._deciding()
        if ours != stored:
            hashed = [name for name in ours.inputs | stored.inputs if ours.inputs.get(name) != stored.inputs.get(name)]
            plain = [
                text.removeprefix("recipe.") for text in differences(stored, ours) if not text.startswith("inputs.")
            ]
            detail = "; ".join([*(f"other {name}" for name in hashed), *plain][:4]) or "its lists in another order"
            raise FastbirdError(f"{folder} is a different run: it has {detail}. Choose another --out.")


class RunManifest(Manifest):
    command = "fastbird train"
    while_unfinished = SETUP

    kind: Literal["run"] = "run"
    format_version: int = RUN_FORMAT_VERSION
    identity: Identity
    classes: list[str]
    data_path: str  # relative to the run
    micro_batch: int
    steps: int
    versions: dict[str, str]
    lowest_rate: int | None = None  # of audio that it can score; since format 2
    embedder: StoredEmbedder | None = None  # of a probe
    metrics: dict[str, int | float | None] = Field(default_factory=dict)  # of the epoch that was kept


class Run:
    """A finished run, or an unfinished one as it was at its last checkpoint."""

    def __init__(self, path: PathLike, encoder: nn.Module | None = None) -> None:
        """Open a run. It stores no code, so one that was trained with an `encoder` from Python needs it again."""
        self.path = Path(path)
        self._encoder = encoder
        self.is_finished = (self.path / MANIFEST).exists() or not (self.path / CHECKPOINT).exists()
        self.manifest = RunManifest.read(self.path, MANIFEST if self.is_finished else SETUP)
        self._weights_so_far = None if self.is_finished else self._from_checkpoint()
        self.recipe = self.manifest.identity.recipe
        self.classes = self.manifest.classes

    def _from_checkpoint(self) -> bytes:
        """Read once, since the run may still be training."""
        if not (self.path / LEARNT).exists():
            raise FastbirdError(f"{self.path} does not list what it learnt from yet. Resume it, if only for a step.")
        checkpoint = load_checkpoint(self.path)
        if self.manifest.embedder and not checkpoint["journal"]["epochs"]:
            raise FastbirdError(f"{self.path} is a probe that is first fitted when an epoch ends. Resume it.")
        done = checkpoint["steps_done"]
        log.warning("%s is unfinished: using its weights after step %d of %d", self.path, done, self.manifest.steps)
        best = checkpoint["best"]
        return safetensors.torch.save(for_scoring(best["weights"] if best else checkpoint["update"]["average"]))

    def _weights(self) -> bytes:
        return self._weights_so_far or inside(self.path, WEIGHTS).read_bytes()

    @classmethod
    def find(cls, run: PathLike, encoder: nn.Module | None = None) -> "Run":
        return run if isinstance(run, Run) else cls(run, encoder)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def metrics(self) -> pl.DataFrame:
        """One row for each epoch."""
        return pl.read_ndjson(inside(self.path, METRICS).read_bytes(), infer_schema_length=None)

    @property
    def out_of_fold(self) -> pl.DataFrame:
        """A scores table of the held-out recordings' first windows, or with timed labels of all their windows."""
        if not self.is_finished:
            raise FastbirdError(f"{self.path} is unfinished, so it has no out-of-fold scores yet.")
        return pl.read_parquet(inside(self.path, OUT_OF_FOLD), glob=False)

    @cached_property
    def learnt(self) -> frozenset[str]:
        """Entries for all the recordings that shaped these weights."""
        return completed(parse_learnt(inside(self.path, LEARNT).read_bytes()), [self.path / self.manifest.data_path])

    @property
    def lowest_rate(self) -> int:
        return self.manifest.lowest_rate or self.recipe.frontend.lowest_rate()

    @cached_property
    def weights_sha256(self) -> str:
        return hashlib.sha256(self._weights()).hexdigest()

    @cached_property
    def embedder(self) -> "Embedder | None":
        if not self.manifest.embedder:
            return None
        from fastbird.models.embedder import Embedder

        return Embedder.load(self.path, self.manifest.embedder)

    def network(self) -> Classifier:
        """The EMA weights, unpadded, on the CPU and in evaluation mode."""
        stored = self.manifest.embedder
        probe = ProbeSize.of(stored.width, stored.classes, len(self.classes)) if stored else None
        network = build_classifier(self.recipe, len(self.classes), encoder=self._encoder, probe=probe)
        try:
            network.load_state_dict(safetensors.torch.load(self._weights()))
        except (safetensors.SafetensorError, RuntimeError) as error:
            raise FastbirdError(f"{self.path / WEIGHTS} is damaged, or does not fit the run's network.") from error
        return network.eval().requires_grad_(False)

    def scorer(self, device: str = "cpu") -> NetworkScorer:
        network = self.network().to(choose_device(device))
        scorer = NetworkScorer(network, self.recipe, self.classes, self.weights_sha256, self.learnt, self.embedder)
        scorer.name = self.path.resolve().name
        scorer.lowest_rate = self.lowest_rate
        return scorer

    def data(self) -> ShardSet:
        """The shard set that it was trained on: where it was then, or in `shards/`."""
        fingerprint = self.manifest.identity.inputs.get("data")
        for path in (self.path / self.manifest.data_path, *sorted(DEFAULT_ROOT.glob("*"))):
            try:
                if (data := ShardSet(path).as_of([fingerprint])).fingerprint == fingerprint:
                    return data
            except FastbirdError:
                continue
        raise FastbirdError(f"The shard set of {self.path} has moved or changed. Name one with --data.")

    def summary(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "notice": self.manifest.embedder and self.manifest.embedder.source.notice,
        } | self.manifest.metrics


def checksum_of_weights(runs: Sequence[Run]) -> str:
    """One run's own, or that of several in any order. Empty for none."""
    checksums = " ".join(sorted(run.weights_sha256 for run in runs))
    return hashlib.sha256(checksums.encode()).hexdigest() if len(runs) > 1 else checksums
