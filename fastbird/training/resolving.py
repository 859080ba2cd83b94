"""A job's recipe: the named one, with what its inputs imply, and then what the user has set."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastbird.audio.band import Band
from fastbird.errors import FastbirdError
from fastbird.models.run import Run
from fastbird.recipe.fitting import fitted_frontend
from fastbird.recipe.load import differences, load_recipe, names_a_network
from fastbird.recipe.networks import CUSTOM
from fastbird.recipe.schema import Recipe
from fastbird.shards.shardset import ShardSet
from fastbird.training.options import Options

if TYPE_CHECKING:
    from fastbird.models.embedder import Embedder

log = logging.getLogger(__name__)

_TEACHERS_TERM = "loss.kl-teacher-student"
_LR_FROM_A_TEACHER = 0.5  # of the recipe's, for a student that starts from a teacher's weights
_TEACHERS_WEIGHT = 2.0  # times that of the recipe's own terms
_TEACHERS_TEMPERATURE = 4.0  # so that low scores, by which a class is ranked too, are learnt as well


def resolved_recipe(
    options: Options, data: ShardSet, init: Run | None, teachers: Sequence[Run], embedder: "Embedder | None"
) -> Recipe:
    given = _given(options)
    if embedder:
        implied = _for_embedder(options, embedder, data.manifest.sample_rate)
    else:
        implied = _inherited(options, given, init, teachers) | _fitted(options, given, data)
    of_teachers_term = {key: value for key, value in given.items() if teachers and key.startswith(_TEACHERS_TERM)}
    recipe = load_recipe(options.recipe, implied | {key: given[key] for key in given if key not in of_teachers_term})
    if teachers and not recipe.needs_teacher:
        told_how_to_start = init or options.weights or options.pretrained is False or "network.from_teacher" in given
        if not told_how_to_start and likest_teacher(recipe, teachers):
            lr = given.get("update.lr", _LR_FROM_A_TEACHER * recipe.update.lr)  # type: ignore[union-attr]
            recipe = load_recipe(recipe, {"network.from_teacher": True, "update.lr": lr})
        recipe = load_recipe(recipe, _distilling(recipe, len(data.classes)))
    recipe = load_recipe(recipe, of_teachers_term)
    if recipe.targets.scored_weight != 1 and not recipe.targets.scored and data.manifest.scored:
        recipe = load_recipe(recipe, {"targets.scored": data.manifest.scored})
    if init:
        log.info("Starting from the %s of %s", recipe.network.arch, init.path)
        if unlike := differences(init.recipe.frontend, recipe.frontend):
            log.warning("%s learnt on another front end: %s", init.path, "; ".join(unlike))
    return recipe


def likest_teacher(recipe: Recipe, teachers: Sequence[Run]) -> Run | None:
    """The first with the student's network and front end, or else with its network."""
    ours = recipe.network
    fitting = [
        run
        for run in teachers
        if not recipe.is_probe
        and (run.recipe.network.arch, run.recipe.network.squeezeformer) == (ours.arch, ours.squeezeformer)
    ]
    return min(fitting, key=lambda run: run.recipe.frontend != recipe.frontend, default=None)


def seconds_asked_for(options: Options) -> float:
    """The window's length, before the rest of the recipe is fitted to it."""
    own = load_recipe(options.recipe).plan.seconds
    given = options.window or (options.overrides or {}).get("plan.seconds", own)
    return load_recipe("quick", {"plan.seconds": given}).plan.seconds


def _given(options: Options) -> dict[str, Any]:
    """The overrides, and the options that are short for some."""
    if options.encoder is not None and options.arch:
        raise FastbirdError("Give an encoder or an arch, not both.")
    shorthands = {
        "network.arch": options.arch if options.encoder is None else CUSTOM,
        "network.pretrained": options.pretrained if options.encoder is None else False,
        "plan.seconds": options.window,
        "epochs": options.epochs,
        "batch_size": options.batch_size,
    }
    given = {key: value for key, value in shorthands.items() if value is not None}
    overrides = dict(options.overrides or {})
    for key in (key for key in given if overrides.get(key, given[key]) != given[key]):
        log.warning("%s is given twice: using the option's %r, and not --set's %r", key, given[key], overrides[key])
    return overrides | given


def _distilling(own: Recipe, classes: int) -> dict[str, Any]:
    """A term for the teachers. It is a mean over classes, and cross-entropy is a sum."""
    weight = sum(term.weight * (classes if term.kind == "cross-entropy" else 1) for term in own.loss)
    return {_TEACHERS_TERM: {"weight": _TEACHERS_WEIGHT * weight, "temperature": _TEACHERS_TEMPERATURE}}


def _for_embedder(options: Options, embedder: "Embedder", sample_rate: int) -> dict[str, Any]:
    """Crops are as long as the embedder's window, and are resampled after the mixes."""
    if options.band:
        raise FastbirdError("An embedder hears its own band. Leave out --band, or use --recipe quick.")
    top_hz = min(sample_rate, embedder.source.sample_rate) / 2
    return {"plan.seconds": embedder.source.seconds, "frontend.sample_rate": sample_rate, "frontend.f_max": top_hz}


def _inherited(options: Options, given: Mapping[str, Any], init: Run | None, teachers: Sequence[Run]) -> dict[str, Any]:
    """The network of the run that this one starts from; or its first teacher's, unless the user names one."""
    is_told = "network.arch" in given or "network" in given or names_a_network(options.recipe)
    parent = init or (None if is_told else next(iter(teachers), None))
    if not parent or parent.recipe.is_probe:
        return {}
    network = parent.recipe.network.model_dump(mode="json", exclude_none=True)
    keys = ["arch", "squeezeformer"] + ([] if options.weights else ["pretrained"])
    return {f"network.{key}": network[key] for key in keys if key in network}


def _fitted(options: Options, given: Mapping[str, Any], data: ShardSet) -> dict[str, Any]:
    if not (options.band or options.window):
        return {}
    band = Band.parse(options.band) if options.band else None
    rate = data.manifest.sample_rate
    if band and band.high_hz > rate / 2:
        raise FastbirdError(f"{data.path} holds nothing above {rate // 2} Hz. Shard it again with --band {band}.")
    usual = load_recipe(options.recipe)
    if not band and rate != given.get("frontend.sample_rate", usual.frontend.sample_rate):
        return {}  # which band is meant is for the user to say
    return fitted_frontend(usual.frontend, rate, seconds_asked_for(options), band)
