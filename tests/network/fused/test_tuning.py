from contextlib import nullcontext

import torch


def test_tuning_takes_the_fastest_tile_that_agrees_and_remembers_it_for_that_card(monkeypatch, tmp_path):
    import triton

    from fastbird.network.fused import tuning

    @tuning.tuned(lambda _: ["usual", "too large", "wrong", "best"])
    def double(values, tile):
        used.append(tile)
        if tile == "too large":
            raise triton.OutOfResources(2, 1, "shared memory")
        return (values * (3 if tile == "wrong" else 2),)

    def tiles_used(context, size=2):
        used.clear()
        with context:
            assert double(torch.ones(size))[0].tolist() == [2] * size
        tuning._chosen.clear()  # as in a new process
        return list(used)

    used = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "device_milliseconds", lambda _, tile: {"usual": 3, "best": 2}.get(tile, 1))
    assert tiles_used(nullcontext()) == ["usual"]
    assert tiles_used(tuning.tuning("H100"))[-2:] == ["best", "best"]
    assert tiles_used(tuning.tuning("H100")) == ["best"]
    assert "wrong" in tiles_used(tuning.tuning("T4")) and "wrong" in tiles_used(tuning.tuning("H100"), size=3)
    with tuning.tuning("H100"):
        assert not double(torch.zeros(5))[0].any() and used[-2:] == ["usual", "usual"]  # zeros prove no tile
    for cache in tmp_path.glob("fastbird-tiles-*"):
        cache.write_text("{")
    assert tiles_used(tuning.tuning("H100"))[-1] == "best"
