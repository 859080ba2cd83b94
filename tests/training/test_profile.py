import json
from pathlib import Path

import pytest
import torch

from tests.helpers import TINY_FLAGS, python


def test_profile_times_every_stage_without_pyav_or_openvino(shards):
    script = (
        "import sys; from fastbird.cli import main; code = main(sys.argv[1:]); "
        "assert not {'av', 'openvino'} & set(sys.modules); sys.exit(code)"
    )
    flags = ["--data", shards.path, *TINY_FLAGS, "--json", "--trace", "trace.json", "--device", "cpu"]
    found = json.loads(python("-c", script, "profile", *flags))
    assert min(found[rate] for rate in ("loader_crops_per_s", "replay_rows_per_s", "train_rows_per_s")) > 0
    assert set(found["stage_ms"]) == {"concatmix", "sumix", "mel", "mixup", "cutmix", "forward", "backward", "update"}
    assert found["bottleneck"] and found["advice"]
    assert "backward" in {event.get("name") for event in json.loads(Path("trace.json").read_text())["traceEvents"]}
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("loader_rate", "train_rate", "mel_ms", "bottleneck", "setting"),
    [(120, 60, 1, "loader", "--codec wav"), (9000, 80, 1, "network", "--arch"), (9000, 99, 50, "mel", "frontend.hop")],
)
def test_profile_names_the_bottleneck(shards, loader_rate, train_rate, mel_ms, bottleneck, setting):
    from fastbird.training.job import Job
    from fastbird.training.options import Options
    from fastbird.training.profile import Profile, diagnose
    from fastbird.training.world import World

    result = Profile("", "cpu", 2, loader_rate, 100, train_rate, stage_ms={"mel": mel_ms, "forward": 9, "backward": 9})
    found, advice = diagnose(result, Job(shards, Options()), World(torch.device("cpu")))
    assert found == bottleneck and setting in advice
