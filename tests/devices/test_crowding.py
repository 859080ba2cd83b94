import threading
import time

import torch

from fastbird.devices import crowding


def test_sleeping_threads_come_and_go_with_the_crowding(monkeypatch):
    def wait_until_sleepers(wanted):
        deadline = time.monotonic() + 60
        while any(thread.name == "fastbird-sleeper" for thread in threading.enumerate()) != wanted:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    load = [1000]  # cores
    monkeypatch.setattr(crowding, "_SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr(crowding, "_seconds_used_by_others", lambda _: load[0] * time.monotonic())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with crowding.yielding_when_crowded():
        for cores in (1000, 0, 1000):
            load[0] = cores
            wait_until_sleepers(cores > 0)
    wait_until_sleepers(False)
