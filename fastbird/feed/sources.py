"""The shard sets and side tables that a run learns from, and which of their recordings validate."""

import logging
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from fastbird.audio.band import Band
from fastbird.errors import FastbirdError, some
from fastbird.feed import crop_ranges
from fastbird.feed.balance import draws_an_epoch
from fastbird.feed.plan import CropPlan, Draws, aligned
from fastbird.feed.pool import Pool
from fastbird.feed.targets import Annotations, Role, Targets, load_annotations
from fastbird.files.folders import PathLike
from fastbird.labels.knowledge import PRESENT, boxes_outside
from fastbird.labels.taxonomy import ANY_CALL
from fastbird.recipe.schema import Recipe
from fastbird.shards.folds import sound_folds
from fastbird.shards.provenance import completed, entries_of
from fastbird.shards.shardset import ShardSet
from fastbird.shards.side_tables import SideTable, TableName

log = logging.getLogger(__name__)

_UNLABELLED_STREAM = 1
_NOISE_STREAM = 2
_NARROW_SHARE = 0.1


class Sources:
    def __init__(
        self,
        recipe: Recipe,
        data: ShardSet,
        fold: int | None,
        extra: Sequence[PathLike] = (),
        noise: PathLike | None = None,
        unlabelled: PathLike | None = None,
        tables: PathLike | None = None,
        validate: PathLike | None = None,
    ) -> None:
        self.recipe = recipe
        self.fold = fold
        _require_given_if_used(recipe, fold is not None or bool(validate), noise, unlabelled)
        others: list[tuple[Role, PathLike | None]] = [*(("extra", path) for path in extra)]
        others += [("unlabelled", unlabelled), ("noise", noise), ("validation", validate)]
        self.roles: list[Role] = ["main", *(role for role, path in others if path is not None)]
        self.pool = Pool([data, *(ShardSet.find(path) for _, path in others if path is not None)])
        self.classes = [ANY_CALL] if recipe.targets.classes == "any-call" else data.classes
        self._labelled_sets = [number for number, role in enumerate(self.roles) if role in ("main", "extra")]
        self.validation_set = self.roles.index("validation") if validate else 0
        self._check()
        self.tables = [
            (number, SideTable(self.pool.sets[number], name, tables))
            for number, role in enumerate(self.roles)
            for name in self._tables_needed(role, self.pool.sets[number])
        ]
        if tables and all(table.path.parent != Path(tables) for _, table in self.tables):
            raise FastbirdError(f"--tables {tables} holds no side table that this recipe needs for these shard sets.")
        self.held_out = np.zeros(len(self.pool.samples), bool)  # [recordings]
        self.held_out[: len(data)] = sound_folds(data.index) == fold
        self.held_out[self.pool.recordings(self.validation_set)] |= bool(validate)
        if validate and unlabelled:
            self._hold_out_unlabelled_copies()

    def _hold_out_unlabelled_copies(self) -> None:
        """A competition's labelled soundscapes are among its unlabelled ones, which may have been cut short."""
        validating = self.pool.sets[self.validation_set].index
        number = self.roles.index("unlabelled")
        is_copy = pl.any_horizontal(pl.col(name).is_in(validating[name].implode()) for name in ("audio_hash", "file"))
        copies = self.pool.sets[number].index.select(is_copy).to_series().to_numpy()
        if copies.all():
            raise FastbirdError("Every recording of --unlabelled is in --validate too. Add other soundscapes.")
        self.held_out[self.pool.recordings(number)] = copies

    @cached_property
    def annotations(self) -> Annotations:
        return load_annotations(
            self.pool, self.tables, self.pool.sets[0].classes, self.recipe.targets.secondary_threshold
        )

    @property
    def learnt(self) -> set[str]:
        """Entries for all that reaches the weights: heard, or learnt by the model behind a side table."""
        heard = entries_of(self.pool.index.filter(~self.held_out), self.pool.sample_rate)
        near = [data.path for data in self.pool.sets]
        return heard.union(*(completed(table.description.learnt, near) for _, table in self.tables))

    @property
    def checksums(self) -> dict[str, str]:
        sets = {
            ("data" if role == "main" else f"{role} set {number}"): data.fingerprint
            for number, (role, data) in enumerate(zip(self.roles, self.pool.sets, strict=True))
        }
        return sets | {f"{table.name} table of set {number}": table.sha256 for number, table in self.tables}

    def targets(self) -> Targets:
        return Targets(self.pool, self.roles, self.pool.sets[0].classes, self.recipe.targets, self.annotations)

    def plan(self, seed: int) -> CropPlan:
        recipe = self.recipe
        pool = self.pool
        window = self.recipe.window_samples
        every = crop_ranges.joined(crop_ranges.labelled(pool, number, window) for number in self._labelled_sets)
        notes = self.annotations
        unlabelled = None
        placement = aligned(pool, window, notes.embeddings or (notes.scores if recipe.targets.soft else None))
        if "unlabelled" in self.roles:
            ranges = crop_ranges.by_length(pool, self.roles.index("unlabelled"), window)
            ranges = ranges.where(~self.held_out[ranges.recording])
            unlabelled = Draws(ranges, seed, _UNLABELLED_STREAM, aligned(pool, window, notes.scores))
        training = every.where(~self.held_out[every.recording])
        is_balanced = recipe.plan.balance < 1 or recipe.plan.least_crops
        repeats = draws_an_epoch(training, self.targets(), recipe.plan, window) if is_balanced else None
        return CropPlan(
            Draws(training, seed, placement=placement, repeats=repeats),
            window,
            recipe.batch_size,
            unlabelled=unlabelled if recipe.plan.unlabelled else None,
            unlabelled_share=recipe.plan.unlabelled,
            soundscapes=unlabelled if recipe.uses("soundscape-mix") else None,
            noise=self.noise(seed) if recipe.uses("background-noise") else None,
        )

    def noise(self, seed: int, to_validate: bool = False) -> Draws:
        """Crops of the noise set. Where both training and validation use it, its last fifth is validation's alone."""
        ranges = crop_ranges.by_length(self.pool, self.roles.index("noise"), self.recipe.window_samples)
        if (
            self.recipe.uses("background-noise")
            and self.recipe.validation.crops == "soundscapes"
            and self.held_out.any()
        ):
            if (count := len(ranges.recording)) < 2:
                raise FastbirdError("--noise is too short to keep a part for validation. Add more, or use --fold none.")
            ranges = ranges.where((np.arange(count) >= count * 4 // 5) == to_validate)
        return Draws(ranges, seed, _NOISE_STREAM)

    def _tables_needed(self, role: Role, data: ShardSet) -> list[TableName]:
        targets = self.recipe.targets
        labelled = role in ("main", "extra")
        is_focal = labelled and data.spans is None  # timed labels say where the calls are
        needs: dict[TableName, object] = {
            "calls": is_focal and targets.call_weights,
            "frames": is_focal and targets.secondary_threshold is not None,
            "scores": (labelled and targets.soft) or (role == "unlabelled" and self.recipe.uses("soundscape-mix")),
            "embeddings": labelled and self.recipe.uses("cosine"),
        }
        return [name for name, is_needed in needs.items() if is_needed]

    def _check(self) -> None:
        recipe = self.recipe
        main = self.pool.sets[0]
        rate = self.pool.sample_rate
        if rate != recipe.frontend.sample_rate:
            raise FastbirdError(
                f"{main.path} is at {rate} Hz and the recipe at {recipe.frontend.sample_rate} Hz. "
                f"Add --band {main.band_of_boxes or 'LOW-HIGH'}, or --set frontend.sample_rate={rate}."
            )
        for data in (self.pool.sets[number] for number in sorted({*self._labelled_sets, self.validation_set})):
            if data.manifest.labelling == "none":
                raise FastbirdError(f"{data.path} has no labels. It can serve as --unlabelled or --noise.")
            if not set(data.classes) & set(main.classes):
                raise FastbirdError(
                    f"{data.path} shares no class with {main.path}. Shard both with one --classes or --taxonomy."
                )
            if strangers := sorted(set(data.classes) - set(main.classes)):
                log.warning(
                    "Ignoring %d classes of %s that %s lacks: %s", len(strangers), data.path, main.path, some(strangers)
                )
        self._require_audible()
        recipe.require_classes(self.classes, main.path)
        if len(self.classes) == 1 and not self._has_negatives():
            raise FastbirdError(
                f"Every recording holds {self.classes[0]}, so there is nothing to tell it from. "
                "Add recordings without it in a noise/ folder, or as --extra."
            )

    def _require_audible(self) -> None:
        frontend = self.recipe.frontend
        boxes = self._boxes()
        suggested = Band.around(boxes, frontend.sample_rate / 2)
        if (lost := boxes_outside(boxes, frontend.f_min, frontend.top_hz)).height:
            low_hz = min(frontend.f_min, lost["low_hz"].to_numpy().min())
            high_hz = min(max(frontend.top_hz, lost["high_hz"].to_numpy().max()), frontend.sample_rate / 2)
            raise FastbirdError(
                f"{lost.height} boxes of {some(lost['label'].unique().sort())} lie outside the {frontend.f_min:g} to "
                f"{frontend.top_hz:g} Hz that the front end hears. Add --band {suggested}, or "
                f"--set frontend.f_min={math.floor(low_hz)} --set frontend.f_max={math.floor(high_hz)}."
            )
        if (
            suggested
            and not self.recipe.is_probe
            and suggested.high_hz - suggested.low_hz < _NARROW_SHARE * (frontend.top_hz - frontend.f_min)
        ):
            log.warning("The boxes fill little of the front end's band. --band %s would suit them", suggested)

    def _boxes(self) -> pl.DataFrame:
        spans = pl.concat(self.pool.sets[number].verdicts for number in self._labelled_sets)
        return spans.filter(pl.col("label").is_in(self.pool.sets[0].classes), verdict=PRESENT)

    @property
    def lowest_rate(self) -> int:
        """The lowest sample rate of audio that the model can score.

        It must hold half of the band that training heard, and the usual lower edge of every class's boxes.
        """
        source_rates = self.pool.index["source_rate"].filter(np.isin(self.pool.set_of, self._labelled_sets))
        usual = source_rates.drop_nulls().quantile(0.5, "lower")
        lower_edges = self._boxes().group_by("label").agg(pl.col("low_hz").median())["low_hz"].drop_nulls()
        return max([self.recipe.frontend.lowest_rate(usual), *(int(2 * edge) + 1 for edge in lower_edges)])

    def _has_negatives(self) -> bool:
        labelled = np.isin(self.pool.set_of, self._labelled_sets)
        primary = self.pool.index["primary"].filter(labelled)
        made_up = any(getattr(spec, "alone", 0) for spec in self.recipe.waveform)
        return made_up or primary.has_nulls() or (self.recipe.targets.classes == "species" and primary.n_unique() > 1)


def _require_given_if_used(recipe: Recipe, validates: bool, noise: object, unlabelled: object) -> None:
    adds_noise = recipe.uses("background-noise")
    validates_in_noise = recipe.validation.crops == "soundscapes"
    needs_noise = adds_noise or (validates_in_noise and validates)
    _check_set("--noise", noise, "bird-free background", needs_noise, is_used=adds_noise or validates_in_noise)
    needs_soundscapes = bool(recipe.plan.unlabelled) or recipe.uses("soundscape-mix")
    _check_set("--unlabelled", unlabelled, "soundscapes", needs_soundscapes, is_used=needs_soundscapes)


def _check_set(option: str, given: object, holding: str, is_needed: bool, is_used: bool) -> None:
    if is_needed and given is None:
        raise FastbirdError(f"This recipe needs {option}: a set of {holding}, from `fastbird shard --unlabelled`.")
    if given is not None and not is_used:
        raise FastbirdError(f"This recipe has no use for {option}. `fastbird recipes` lists those that do.")
