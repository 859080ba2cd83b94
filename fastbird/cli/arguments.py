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
        ("export", "write a run as an OpenVINO model", _export),
        ("predict", "score recordings with a model", _predict),
        ("evaluate", "compare scores with labels", _evaluate),
        ("demo", "run the whole chain on generated calls", _demo),
    ):
        command = commands.add_parser(
            name, help=purpose, description=purpose, argument_default=argparse.SUPPRESS
        )
        add_options(command.add_argument)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _shard(add: Any) -> None:
    add("--src", required=True, metavar="DIR", help="the recordings")
    add("--out", metavar="DIR", help="default: shards/<name of --src>")
    add("--metadata", metavar="CSV", help="labels; default: BirdCLEF's table beside --src, else folder names")
    add(
        "--classes",
        metavar="CSV",
        help="the classes in order; default: taxonomy.csv or sample_submission.csv",
    )
    add(
        "--codec",
        choices=["flac", "wav"],
        help="wav is about twice the size and needs no decoding; default: flac",
    )
    add("--sample-rate", type=int, metavar="HZ", help="default: 32000")
    add("--workers", type=int, metavar="N", help="processes; default: one for each core")
    add("--strict", action="store_true", help="stop at a file that cannot be used whole")


def _verify(add: Any) -> None:
    add("shards", metavar="SHARDS")


def _training_options(add: Any) -> None:
    add("--data", metavar="SHARDS", help="default: shards/train_audio, or the only set in shards/")
    add("--recipe", metavar="NAME_OR_FILE", help="default: sumix")
    add("--arch", help="rexnet150, efficientnet_b2, or any timm name; timm/<name> forces timm's")
    add("--epochs", type=int, metavar="N")
    add("--batch-size", type=int, metavar="N")
    add(
        "--set",
        dest="overrides",
        type=_override,
        action="append",
        metavar="KEY=VALUE",
        help="change a recipe value, as in update.lr=3e-4",
    )
    add("--fold", type=_fold, metavar="N|none", help="the fold that validates, from 0 to 4; default: 0")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--no-pretrained", dest="pretrained", action="store_false", help="start from random weights")
    add("--weights", metavar="FILE", help="a local copy of the network's ImageNet weights")
    add("--teacher", metavar="RUN", help="the run to distil, for sumix-distill and sumix-time")
    add("--device", help="auto, cpu, cuda or cuda:N; default: auto")
    add("--loader", help="auto, triton, cpu or dali; default: triton on CUDA, else cpu")
    add("--threads", type=int, metavar="N", help="that read and decode")
    add("--micro-batch", type=int, metavar="N", help="default: the most rows that fit in memory")
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="torch.compile; default: for long runs on CUDA",
    )


def _train(add: Any) -> None:
    _training_options(add)
    add("--out", metavar="DIR", help="default: a folder in runs/ that is named after these options")


def _profile(add: Any) -> None:
    _training_options(add)
    add("--loader-only", action="store_true")
    add("--steps", type=int, metavar="N", help="to time; default: 40 on a GPU, 4 on a CPU")
    add("--trace", metavar="FILE", help="also write a Chrome trace, for Perfetto")


def _export(add: Any) -> None:
    add("run", metavar="RUN")
    add("--out", metavar="DIR", help="default: model")
    add("--data", metavar="SHARDS", help="audio for the checks; default: the run's")


def _predict(add: Any) -> None:
    add("paths", nargs="+", metavar="PATH", help="audio files or folders")
    add("--model", required=True, metavar="DIR")
    add("--out", default="scores.csv", metavar="FILE", help=".csv or .parquet; default: scores.csv")
    add("--hop", type=float, metavar="SECONDS", help="between rows; default: the length of a row")
    add("--channel", type=int, metavar="N", help="counted from 1; default: the channels' mean")
    add("--strict", action="store_true", help="stop at a file that cannot be read whole")


def _evaluate(add: Any) -> None:
    add("scores", metavar="SCORES")
    add("--truth", required=True, metavar="FILE", help="timed labels, or a metadata table")
    add("--threshold", type=float, metavar="P", help="for row F1; default: 0.5")
    add("--unlabelled", choices=["absent", "unchecked"], help="what a window with no label is")


def _demo(add: Any) -> None:
    add("--out", metavar="DIR", help="keep the files in this new folder")


def _fold(text: str) -> int | None:
    if text.lower() == "none":
        return None
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a fold's number nor none")
    return int(text)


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
