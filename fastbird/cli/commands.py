"""The commands and their options. Each calls the public function of its name, with the options that were given."""

from pathlib import Path

import click

import fastbird
from fastbird import limits
from fastbird.cli.parameters import DAY, FOLD, NUMBER_OR_FILE, OVERRIDE, WEIGHTS, Command, option

FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
FILE_OR_FOLDER = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)
BLEND = click.Choice(["mean", "rank"])
DEVICE_OF_A_RUN = "For a run: auto (the default), cpu, cuda or cuda:N."


@click.group(help=fastbird.__doc__, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(fastbird.__version__, message="fastbird %(version)s")
def commands() -> None:
    pass


def _command(name: str, purpose: str, *parameters: click.Parameter) -> None:
    as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")
    commands.add_command(Command(name, params=[*parameters, as_json], help=purpose))


def _set(example: str) -> click.Option:
    return option("--set", "overrides", type=OVERRIDE, multiple=True, help=f"Change the recipe, as in {example}")


_TIMED_LABELS = [
    option("--label-column", metavar="NAME", help="The column of labels, where it has none of the usual names."),
    option("--gaps", type=click.Choice(["absent", "unchecked"]), help="What a stretch with no label is."),
]
_TAXONOMY = option("--taxonomy", type=FILE, help="Common and scientific names of the classes.")
_NAMES_AND_AUDIO = [
    _TAXONOMY,
    option("--audio", type=FOLDER, help="The scored folder. By default, where the ledger says."),
]
_WHEN_AND_WHERE = [
    option("--site", metavar="RULE", help="folder (the default), folder:LEVEL, name:REGEX, path:REGEX, or a table."),
    option("--timezone", metavar="ZONE", help="Of clocks that state none, and of the results: Europe/London or UTC-4."),
]
_DETECTING = [
    click.Argument(["scores"], type=FILE, nargs=-1, required=True),
    option("--threshold", type=NUMBER_OR_FILE, help="One for all species, or a table of label and threshold."),
    option("--species", type=FILE, help="Look only for these, one name a line."),
    *_WHEN_AND_WHERE,
]
_OF_A_MODEL = [
    option("--species", type=FILE, help="Keep only these, one name a line."),
    option("--label-file", type=FILE, help="BirdNET's labels. By default, those beside its file."),
]
_TRAINING = [
    option("--data", type=FOLDER, help="A shard set. By default shards/train_audio, or the only set in shards/."),
    option("--recipe", metavar="NAME_OR_FILE", help="See `fastbird recipes`."),
    option("--arch", metavar="NAME", help="rexnet150, efficientnet_b2, or any timm name; timm/<name> forces timm's."),
    option("--epochs", type=COUNT, help="By default, the recipe's."),
    option("--batch-size", type=click.IntRange(min=2), help="By default, the recipe's."),
    option("--window", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="By default, the recipe's."),
    option("--band", metavar="LOW-HIGH", help="In Hz, as in 30-200 or 15k-120k. The front end is fitted to it."),
    _set("update.lr=3e-4"),
    option("--fold", type=FOLD, help="The fold that validates; all trains a run for each."),
    option("--seed", type=click.IntRange(min=0), help="All chance follows from it."),
    option("--no-pretrained", "pretrained", flag_value=False, help="Start from random weights."),
    option("--weights", type=FILE, help="A local copy of the network's ImageNet weights."),
    option("--embedder", type=FILE, help="For probe: BirdNET v2.4's TFLite file, or an ONNX or OpenVINO model."),
    option("--embedder-rate", type=click.IntRange(*limits.SAMPLE_RATES), help="That it takes, unless it is BirdNET."),
    option("--init", type=FOLDER, help="A run to start from. Its head carries over by class name."),
    option("--extra", type=FOLDER, multiple=True, help="A further labelled set, or sorted clips. It never validates."),
    option("--noise", type=FOLDER, help="A shard set of bird-free background."),
    option("--unlabelled", type=FOLDER, help="A shard set of soundscapes, for cad and noisy-student."),
    option("--validate", type=FOLDER, help="A labelled shard set that validates in place of the fold."),
    option("--tables", type=FOLDER, help="Side tables that `annotate --out` wrote."),
    option("--teacher", type=FOLDER, multiple=True, help="A run to distil. Several teach as their ensemble."),
    option("--device", metavar="NAME", help="auto, cpu, cuda or cuda:N."),
    option("--loader", type=click.Choice(["auto", "triton", "cpu", "dali"]), help="auto is triton on CUDA, else cpu."),
    option("--threads", type=COUNT, help="Threads that read and decode."),
    option("--micro-batch", type=COUNT, help="By default, the most rows that fit in memory."),
    option("--fused/--no-fused", help="Fused kernels. By default, where they prove right and faster."),
    option("--compile/--no-compile", help="torch.compile. By default, for long CUDA runs that are not fused."),
    option("--no-cuda-graphs", "cuda_graphs", flag_value=False, help="Launch each kernel from Python."),
]

_command(
    "shard",
    "Pack a folder of recordings into a shard set, or add its new ones.",
    option("--src", type=FOLDER, required=True, help="The recordings."),
    option("--out", type=FOLDER, help="By default, shards/<name of --src>."),
    option("--metadata", type=FILE, help="Labels. By default BirdCLEF's table beside --src, else folder names."),
    option("--labels", type=FILE_OR_FOLDER, help="Timed labels: a table, or a folder of them."),
    *_TIMED_LABELS,
    option("--unlabelled", is_flag=True, help="The recordings have no labels: noise, or soundscapes."),
    option("--taxonomy", type=FILE, help="Names, families and orders. By default, eBird's table beside --src."),
    option(
        "--group-by",
        metavar="COLUMN|folder|name:REGEX",
        help="What a fold never splits. By default, recordists and sites.",
    ),
    option("--classes", type=FILE, help="The classes in order. By default, taxonomy.csv or sample_submission.csv."),
    option("--codec", type=click.Choice(["flac", "wav"]), help="wav is about twice the size, and needs no decoding."),
    option("--sample-rate", type=click.IntRange(*limits.SAMPLE_RATES), help="In Hz. By default 32000."),
    option("--band", metavar="LOW-HIGH", help="In Hz, as in 15k-120k. It chooses a sample rate that holds it."),
    option("--max-seconds", type=click.FloatRange(min=1), help="Keep only the start of longer recordings."),
    option("--workers", type=COUNT, help="Processes. By default, one for each core."),
    option("--strict", is_flag=True, help="Stop at a file that cannot be used whole."),
)
_command("verify", "Check a shard set against its checksums.", click.Argument(["shards"], type=FOLDER))
_command(
    "train",
    "Train a classifier, or resume an unfinished run.",
    *_TRAINING,
    option("--out", type=FOLDER, help="By default, a folder in runs/ that is named after these options."),
    option("--time-limit", metavar="TIME", help="Stop in time with a checkpoint, as in 11h or 8h30m."),
    option("--resume", type=FOLDER, help="A run or a folder of folds to carry on from, which may be read-only."),
    option("--save-every", type=COUNT, metavar="EPOCHS", help="Keep these epochs, as runs inside the run."),
)
_command(
    "runs",
    "List runs side by side. By default, all in runs/.",
    click.Argument(["paths"], type=FOLDER, nargs=-1),
)
_command(
    "profile",
    "Time the loader and the training step, and name the bottleneck.",
    *_TRAINING,
    option("--loader-only", is_flag=True, help="Time no network."),
    option("--steps", type=COUNT, help="Steps to time. By default, 40 on a GPU and 4 on a CPU."),
    option("--trace", type=FILE, help="Also write a Chrome trace, for Perfetto."),
)
_command(
    "export",
    "Write runs as one OpenVINO model. Several make an ensemble.",
    click.Argument(["runs"], type=FOLDER, nargs=-1, required=True),
    option("--out", type=FOLDER, help="The model's folder."),
    option("--data", type=FOLDER, help="A shard set, for the checks. By default, the first run's."),
    option("--weights", type=WEIGHTS, help="Of the runs; fit uses out-of-fold scores. By default they are equal."),
    option("--blend", type=BLEND, help="For submissions."),
    option("--average", is_flag=True, help="Average the runs' weights into one network."),
    _set("postprocess.threshold.value=0.3"),
    option("--int8", is_flag=True, help="Quantise, and fail unless the scores hold."),
    option("--kaggle", is_flag=True, help="Add the wheels and the notebook for an offline submission."),
)
_command(
    "predict",
    "Score audio files or folders with a model.",
    click.Argument(["paths"], type=FILE_OR_FOLDER, nargs=-1, required=True),
    option("--model", type=FILE_OR_FOLDER, required=True, help="An exported model, a run, or BirdNET's TFLite file."),
    *_OF_A_MODEL,
    option("--out", type=FILE, help=".csv or .parquet. By default scores.csv, or submission.csv."),
    option("--hop", type=click.FloatRange(min=limits.SHORTEST_HOP), help="Seconds between rows; by default, a row's."),
    option("--channel", type=COUNT, help="Counted from 1. By default, the channels' mean."),
    option(
        "--embeddings",
        type=FILE,
        is_flag=False,
        flag_value="embeddings.parquet",
        help="Also write these; with no name, to embeddings.parquet.",
    ),
    option("--device", metavar="NAME", help=DEVICE_OF_A_RUN),
    option("--strict", is_flag=True, help="Stop at a file that cannot be read whole."),
    *_WHEN_AND_WHERE,
    option("--part", metavar="I/N", help="Score this share of the files. By default, as torchrun or SLURM says."),
    option("--format", type=click.Choice(["scores", "kaggle"]), help="A scores table, or a submission."),
    option("--sample", type=FILE, help="The sample submission. By default, the one beside PATHS."),
    option("--blend", type=BLEND, help="Of an ensemble in a submission. By default, as exported."),
    option("--minutes", type=click.FloatRange(0, min_open=True), help="A deadline; members are dropped to meet it."),
)
_command(
    "evaluate",
    "Compare a scores table, or BirdNET's results, with labels; or pool the out-of-fold scores of runs.",
    click.Argument(["scores"], type=FILE_OR_FOLDER, nargs=-1, required=True),
    option("--truth", type=FILE_OR_FOLDER, help="Timed labels, a metadata table, or sorted clips."),
    *_TIMED_LABELS,
    option("--threshold", type=click.FloatRange(0, 1), help="For row F1, and the report's errors."),
    option("--thresholds", type=FILE, help="Write each species' threshold for --precision, as CSV."),
    option(
        "--precision",
        "--probability",
        "precision",
        type=click.FloatRange(0, 1, min_open=True),
        help="That --thresholds are to reach; from clips, the probability of being right.",
    ),
    option("--keep-trained", is_flag=True, help="Also count audio that the model trained on."),
    option("--report", type=FILE, help="Write an HTML page of tables, curves and the worst errors."),
    *_NAMES_AND_AUDIO,
)
_command(
    "detect",
    "Turn scores into detections and review clips.",
    *_DETECTING,
    option("--no-merge", "merge", flag_value=False, help="Keep neighbouring windows apart."),
    option("--format", type=click.Choice(["csv", "raven", "audacity", "birdnet"]), help="Of the detections."),
    option("--combined", is_flag=True, help="One Raven or BirdNET table for all files."),
    option("--out", type=FOLDER, help="By default, detections."),
    option("--clips", type=FOLDER, help="Also write clips to review."),
    option("--clips-by", type=click.Choice(["scores", "site-day"]), help="Across scores, or each site and day's best."),
    option("--clips-per-species", type=COUNT, help="At most. By default 20 across scores, and all by site and day."),
    *_NAMES_AND_AUDIO,
)
_command(
    "summarize",
    "Turn a season's scores into activity, detection histories and a page.",
    *_DETECTING,
    option("--occasion-days", type=COUNT, help="The length of an occasion in the histories."),
    option("--first-day", type=DAY, help="Of the season. By default, the first with audio."),
    option("--last-day", type=DAY, help="By default, the last with audio."),
    _TAXONOMY,
    option("--out", type=FOLDER, help="By default, summary."),
)
_command(
    "annotate",
    "Score a shard set, for a recipe to learn from.",
    click.Argument(["shards"], type=FOLDER),
    option("--model", type=FILE_OR_FOLDER, help="A run, a folder of folds, an exported model, or BirdNET's file."),
    *_OF_A_MODEL,
    option("--out", type=FOLDER, help="A folder for the table. By default, the shard set."),
    option("--from", "source", type=FILE_OR_FOLDER, help="Scores, BirdNET's results, or embeddings."),
    option(
        "--table",
        type=click.Choice(["scores", "calls", "frames", "embeddings"]),
        help="By default calls from nocall, else scores.",
    ),
    option("--hop", type=click.FloatRange(min=limits.SHORTEST_HOP), help="Seconds between rows; by default, a row's."),
    option("--device", metavar="NAME", help=DEVICE_OF_A_RUN),
)
_command(
    "recipes",
    "List the recipes, or print one as TOML.",
    click.Argument(["name"], required=False, metavar="[NAME_OR_FILE]"),
    _set("update.lr=3e-4"),
)
_command(
    "demo",
    "Run the whole chain on generated calls.",
    option("--out", type=FOLDER, help="Keep the files in this new folder."),
)
