"""The commands and their options. An option that is not given keeps its function's default."""

import argparse
from typing import Any, NoReturn

import fastbird


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fastbird", description=fastbird.__doc__)
    parser.add_argument("--version", action="version", version=f"fastbird {fastbird.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose, add_options in (
        ("shard", "pack a folder of recordings into a shard set", _shard),
        ("verify", "check a shard set against its checksums", _verify),
        ("train", "train a classifier, or resume an unfinished run", _train),
        ("profile", "time the loader and the training step, and name the bottleneck", _profile),
        ("export", "write runs as one OpenVINO model", _export),
        ("predict", "score recordings with a model", _predict),
        ("evaluate", "compare scores with labels", _evaluate),
        ("detect", "turn scores into detections and review clips", _detect),
        ("annotate", "score a shard set, for a recipe to learn from", _annotate),
        ("recipes", "list the recipes, or print one as TOML", _recipes),
        ("demo", "run the whole chain on generated calls", _demo),
    ):
        command = commands.add_parser(
            name, allow_abbrev=False, help=purpose, description=purpose, argument_default=argparse.SUPPRESS
        )
        add_options(command.add_argument)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _shard(add: Any) -> None:
    add("--src", required=True, metavar="DIR", help="the recordings")
    add("--out", metavar="DIR", help="default: shards/<name of --src>")
    add("--metadata", metavar="CSV", help="labels; default: BirdCLEF's table beside --src, else folder names")
    add("--labels", metavar="FILE_OR_DIR", help="timed labels: Raven, Audacity or BirdCLEF's soundscape tables")
    _timed_label_options(add)
    add("--unlabelled", action="store_true", help="the recordings have no labels: noise, or soundscapes")
    add("--taxonomy", metavar="CSV", help="names, families and orders; default: eBird's table beside --src")
    add("--group-by", metavar="COLUMN|folder", help="what a fold never splits; default: the recordist")
    add("--classes", metavar="CSV", help="the classes in order; default: taxonomy.csv or sample_submission.csv")
    add("--codec", choices=["flac", "wav"], help="wav is about twice the size and needs no decoding; default: flac")
    add("--sample-rate", type=int, metavar="HZ", help="default: 32000")
    add("--workers", type=int, metavar="N", help="processes; default: one for each core")
    add("--strict", action="store_true", help="stop at a file that cannot be used whole")


def _timed_label_options(add: Any) -> None:
    add("--label-column", metavar="NAME", help="where it is none of the usual names")
    add("--gaps", choices=["absent", "unchecked"], help="what a stretch with no label is")


def _set_option(add: Any, example: str) -> None:
    add(
        "--set",
        dest="overrides",
        type=_override,
        action="append",
        metavar="KEY=VALUE",
        help=f"change the recipe, as in {example}",
    )


def _verify(add: Any) -> None:
    add("shards", metavar="SHARDS")


def _training_options(add: Any) -> None:
    add("--data", metavar="SHARDS", help="default: shards/train_audio, or the only set in shards/")
    add("--recipe", metavar="NAME_OR_FILE", help="see `fastbird recipes`; default: sumix")
    add("--arch", help="rexnet150, efficientnet_b2, or any timm name; timm/<name> forces timm's")
    add("--epochs", type=int, metavar="N")
    add("--batch-size", type=int, metavar="N")
    _set_option(add, "update.lr=3e-4")
    add("--fold", type=_fold, metavar="N|none", help="the fold that validates, from 0 to 4; default: 0")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--no-pretrained", dest="pretrained", action="store_false", help="start from random weights")
    add("--weights", metavar="FILE", help="a local copy of the network's ImageNet weights")
    add("--init", metavar="RUN", help="start from a run's weights; its head carries over by class name")
    add("--extra", action="append", metavar="SHARDS", help="a further labelled set, which never validates")
    add("--noise", metavar="SHARDS", help="bird-free background")
    add("--unlabelled", metavar="SHARDS", help="soundscapes, for cad and noisy-student")
    add("--teacher", metavar="RUN", help="the run to distil, for sumix-distill and sumix-time")
    add("--device", help="auto, cpu, cuda or cuda:N; default: auto")
    add("--loader", help="auto, triton, cpu or dali; default: triton on CUDA, else cpu")
    add("--threads", type=int, metavar="N", help="that read and decode")
    add("--micro-batch", type=int, metavar="N", help="default: the most rows that fit in memory")
    add("--fused", action=argparse.BooleanOptionalAction, help="fused kernels; default: where they prove faster")
    add("--compile", action=argparse.BooleanOptionalAction, help="torch.compile; default: long CUDA runs, if not fused")
    add("--no-cuda-graphs", dest="cuda_graphs", action="store_false", help="launch each kernel from Python")


def _train(add: Any) -> None:
    _training_options(add)
    add("--out", metavar="DIR", help="default: a folder in runs/ that is named after these options")


def _profile(add: Any) -> None:
    _training_options(add)
    add("--loader-only", action="store_true")
    add("--steps", type=int, metavar="N", help="to time; default: 40 on a GPU, 4 on a CPU")
    add("--trace", metavar="FILE", help="also write a Chrome trace, for Perfetto")


def _export(add: Any) -> None:
    add("runs", nargs="+", metavar="RUN", help="several make an ensemble")
    add("--out", metavar="DIR", help="default: model")
    add("--data", metavar="SHARDS", help="audio for the checks; default: the first run's")
    add(
        "--weights",
        type=_weights,
        metavar="A,B,...|fit",
        help="of the runs; fit uses out-of-fold scores; default: equal",
    )
    add("--blend", choices=["mean", "rank"], help="for submissions; default: mean")
    _set_option(add, "postprocess.threshold.value=0.3")
    add("--int8", action="store_true", help="quantise, and fail unless the scores hold")
    add("--kaggle", action="store_true", help="add the wheels and the notebook for an offline submission")


def _predict(add: Any) -> None:
    add("paths", nargs="+", metavar="PATH", help="audio files or folders")
    add("--model", required=True, metavar="DIR", help="an exported model, or a run")
    add("--out", metavar="FILE", help=".csv or .parquet; default: scores.csv, or submission.csv")
    add("--hop", type=float, metavar="SECONDS", help="between rows; default: the length of a row")
    add("--channel", type=int, metavar="N", help="counted from 1; default: the channels' mean")
    add(
        "--embeddings",
        nargs="?",
        const="embeddings.parquet",
        metavar="FILE",
        help="also write these; default: embeddings.parquet",
    )
    add("--device", help="for a run: auto, cpu, cuda or cuda:N; default: auto")
    add("--strict", action="store_true", help="stop at a file that cannot be read whole")
    add("--format", choices=["scores", "kaggle"], help="default: scores")
    add("--sample", metavar="CSV", help="the sample submission; default: the one beside PATH")
    add("--blend", choices=["mean", "rank"], help="of an ensemble in a submission; default: as exported")
    add("--minutes", type=float, metavar="N", help="a submission's deadline; members are dropped to meet it")


def _evaluate(add: Any) -> None:
    add("scores", metavar="SCORES", help="a scores table, or BirdNET's results")
    add("--truth", required=True, metavar="FILE_OR_DIR", help="timed labels, or a metadata table")
    _timed_label_options(add)
    add("--threshold", type=float, metavar="P", help="for row F1; default: 0.5")
    add("--thresholds", metavar="CSV", help="write each species' threshold for --precision")
    add("--precision", type=float, metavar="P", help="default: 0.9")
    add("--report", metavar="HTML", help="write a page of tables, curves and the worst errors")
    _result_options(add)


def _detect(add: Any) -> None:
    add("scores", metavar="SCORES")
    add("--threshold", type=_number_or_file, metavar="NUMBER_OR_FILE", help="default: 0.5")
    add("--species", metavar="FILE", help="look only for these, one name a line")
    add("--no-merge", dest="merge", action="store_false", help="keep neighbouring windows apart")
    add("--format", choices=["csv", "raven", "audacity", "birdnet"], help="default: csv")
    add("--combined", action="store_true", help="one Raven or BirdNET table for all files")
    add("--out", default="detections", metavar="DIR", help="default: detections")
    add("--clips", metavar="DIR", help="also write clips to review")
    add("--clips-per-species", type=int, metavar="N", help="default: 20")
    _result_options(add)


def _result_options(add: Any) -> None:
    add("--taxonomy", metavar="CSV", help="common and scientific names of the classes")
    add("--audio", metavar="DIR", help="the scored folder; default: where the ledger says")


def _annotate(add: Any) -> None:
    add("shards", metavar="SHARDS")
    add("--model", metavar="DIR", help="a run, or an exported model")
    add("--from", dest="source", metavar="FILE_OR_DIR", help="scores, BirdNET's results, or embeddings")
    add("--table", choices=["scores", "calls", "frames", "embeddings"], help="default: calls from nocall, else scores")
    add("--hop", type=float, metavar="SECONDS", help="default: the length of a row")
    add("--device", help="for a run: auto, cpu, cuda or cuda:N; default: auto")


def _recipes(add: Any) -> None:
    add("name", nargs="?", metavar="NAME_OR_FILE")
    _set_option(add, "update.lr=3e-4")


def _demo(add: Any) -> None:
    add("--out", metavar="DIR", help="keep the files in this new folder")


def _fold(text: str) -> int | None:
    if text.lower() == "none":
        return None
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a fold's number nor none")
    return int(text)


def _number_or_file(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _weights(text: str) -> list[float] | str:
    try:
        return text if text == "fit" else [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither fit nor numbers such as 2,1,1") from None


def _override(text: str) -> tuple[str, Any]:
    """The value is TOML, or else plain text."""
    import tomllib

    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
