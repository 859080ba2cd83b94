"""The GPU check: tests, loaders, training, peers and the card's ceiling, in parts of a few minutes each.

    python -m benchmarks.gpu [PART ...] [--data SHARDS] [--out FILE]

It runs from a bare checkout, without PyAV, OpenVINO or DALI.
"""

import argparse
import importlib.util
import math
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks import loading, training
from benchmarks.cold_start import cold_command
from benchmarks.corpus import BIRDCLEF_2023_RECORDINGS, WINDOW, Corpus, build_corpus
from benchmarks.harness import Contender, Results, in_fresh_process, machine, rates
from fastbird import ShardSet
from fastbird.devices.toolchain import choose_device
from fastbird.training.profile import device_name
from fastbird.training.world import World

ROOT = Path(__file__).parent.parent
PARTS = ("tests", "loader", "training", "compiled-peer", "quick", "memory", "command", "bandwidth")
_AUDIO_BYTES = 2e9  # far more than any CPU cache
_MOST_TARS = 200


def run_tests(tiny: bool) -> dict[str, object]:
    on_any_device = "feed/test_loader.py", "feed/test_flac_kernel.py", "network/fused", "training/test_acceleration.py"
    files = [f"tests/{name}" for name in ("gpu", *on_any_device)]
    on_gpu = "(gpu or cuda or fused or caught_in_half or test_flac_kernel) and not compiles"
    chosen = "planned_samples and not interpreter" if tiny else on_gpu
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", chosen]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout[-6000:])
    return {"passed": done.returncode == 0, "summary": done.stdout.strip().splitlines()[-1]}


def copy_bandwidth(device: str, size: int) -> list[float]:
    """Gigabytes a second, read plus written. Training is bound by memory traffic, so this is its ceiling."""
    world = World(choose_device(device))
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=world.device)

    def copy() -> float:
        for _ in range(10):
            target.copy_(source)
        world.synchronize()
        return 10 * 2 * size / 1e9

    return rates(copy, 6)[1:]


def realistic_corpus(source: Path, work: Path, tiny: bool) -> Corpus:
    data = ShardSet(source)
    # Clips shorter than a crop would flatter every loader. A few hundred recordings are enough to encode.
    data.index = data.index.filter(data.index["samples"] >= WINDOW, shard=0).drop_nulls("primary").head(200)
    if data.index.is_empty():
        raise SystemExit(f"{source} needs recordings of 5 s or more that have a primary label.")
    data.manifest, data.tars = data.manifest.model_copy(update={"tars": data.manifest.tars[:1]}), data.tars[:1]
    copies = 1 if tiny else min(math.ceil(_AUDIO_BYTES / data.manifest.tars[0].size), _MOST_TARS)
    return build_corpus(data, work, 64 if tiny else BIRDCLEF_2023_RECORDINGS, copies)


def training_contenders(corpus: Corpus, setting: dict, tiny: bool) -> dict[str, dict[str, Contender]]:
    """By part. fastbird takes its turns in each, so that every ratio comes from one stretch of time."""
    # The notebook's workers hold two batches each, so fewer steps would time only its queue.
    uncompiled = training.contenders(corpus, 2 if tiny else 40, **setting)
    ours, compiled = uncompiled["fastbird"], uncompiled.pop("(b) torch.compile")
    del uncompiled["(b) channels-last, default allocator"]  # the setting is for a CPU's memory
    quick = partial(training.fastbird_training, corpus.flac, 2 if tiny else 200, recipe="quick")
    quick = partial(quick, **setting) if tiny else quick
    parts = {
        "training": uncompiled | {"fastbird --no-fused": partial(ours, fused=False, compile=False)},
        "compiled-peer": {
            "fastbird": ours,
            "(b) torch.compile": compiled,
            "(b) torch.compile, CUDA graphs": partial(compiled, compile_mode="reduce-overhead"),
        },
        "quick": {"fastbird": quick, "fastbird --no-cuda-graphs": partial(quick, cuda_graphs=False)},
    }
    if setting["device"] == "cpu":  # where these would only repeat the others
        del parts["training"]["fastbird --no-fused"], parts["quick"]["fastbird --no-cuda-graphs"]
        parts["compiled-peer"] = {"(b) torch.compile": compiled}
    return parts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--data", type=Path, default=ROOT / "benchmarks" / "sample", help="a FLAC shard set")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--tiny", action="store_true", help="only show that the check works; runs on a CPU too")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each contender gets")
    parser.add_argument("--epochs", type=int, default=200, help="of the part named command")
    arguments = parser.parse_args()
    tiny, on_gpu = arguments.tiny, torch.cuda.is_available()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}")
    if not (on_gpu or tiny):
        parser.error("there is no CUDA device; --tiny runs without one")

    device, batch_size, results = "cuda" if on_gpu else "cpu", 4 if tiny else 336, Results(arguments.out)
    results.record("machine", machine() | {"device": device_name(choose_device(device)), "tiny": tiny})
    setting = {"arch": "test_resnet" if tiny else "rexnet_150", "batch_size": batch_size, "device": device}
    rounds = 1 if tiny else arguments.rounds
    with tempfile.TemporaryDirectory() as work:
        corpus = realistic_corpus(arguments.data, Path(work), tiny)
        trainers = training_contenders(corpus, setting, tiny)
        for part in arguments.parts or PARTS:
            if part == "tests":
                results.record(part, outcome := run_tests(tiny))
                if not outcome["passed"]:
                    return 1
            elif part == "loader":
                contenders = loading.contenders(corpus, batch_size, device, 0.05 if tiny else 3)
                if on_gpu and importlib.util.find_spec("triton"):
                    kernel = partial(loading.kernel_milliseconds, corpus.flac, batch_size)
                    results.compare("decoding a batch", "ms", {"fastbird": kernel}, 1)
                results.compare(part, "crops/s", contenders, rounds)
            elif part == "bandwidth":
                copy = partial(copy_bandwidth, device, 1 << (20 if tiny else 30))
                results.compare(part, "GB/s", {"copy": copy}, 1)
            elif part == "memory":
                if on_gpu:
                    peak = partial(training.peak_gigabytes, corpus.flac, micro_batch=batch_size, **setting)
                    results.record("memory without micro-batches", {"gigabytes": in_fresh_process(peak)})
            elif part == "command":
                results.record(part, cold_command(corpus.flac, epochs=1 if tiny else arguments.epochs, **setting))
                print(results.sections[part])
            else:
                results.compare(part, "rows/s", trainers[part], rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
