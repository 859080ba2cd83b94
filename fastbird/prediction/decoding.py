"""Decoding in a process for each core, while a GPU scores. Threads would not do: PyAV holds the GIL between packets."""

import mmap
import multiprocessing
import signal
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from fastbird.errors import FastbirdError

Batch = tuple[Any, np.ndarray]  # anything small, and float32 samples


def from_processes(sources: Sequence[Iterable[Batch]], most_samples: int) -> Generator[tuple[int, Batch], None, None]:
    """Run each source in a process, and yield their batches in turn, each with its source's number.

    Samples lie in memory that is shared, and last until the next batch is asked for.
    """
    context = multiprocessing.get_context("fork")  # which shares memory without a container's small /dev/shm
    slots = [np.frombuffer(mmap.mmap(-1, 4 * most_samples), np.float32) for _ in sources]
    pipes: dict[int, Connection] = {}
    processes = []
    try:
        for number, source in enumerate(sources):
            pipes[number], theirs = context.Pipe()
            arguments = source, slots[number], theirs, list(pipes.values())
            processes.append(context.Process(target=_produce, args=arguments, daemon=True))
            processes[-1].start()
            theirs.close()
        while pipes:
            for number, pipe in list(pipes.items()):
                if (message := _received(pipe)) is None:
                    del pipes[number]
                    continue
                small, shape = message
                yield number, (small, slots[number][: np.prod(shape)].reshape(shape))
                with suppress(ConnectionError):  # the next message will say so
                    pipe.send("taken")
    finally:
        for process in processes:
            process.kill()
            process.join()


def _received(pipe: Connection) -> Any:
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError):
        raise FastbirdError(
            "A decoding process died, perhaps for lack of memory. The same command carries on."
        ) from None
    if isinstance(message, Exception):
        raise message
    return message


def _produce(source: Iterable[Batch], slot: np.ndarray, pipe: Connection, parents_ends: list[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for end in parents_ends:  # or this process would outlive a parent that is killed
        end.close()
    with suppress(EOFError, ConnectionError):
        try:
            for count, (small, samples) in enumerate(source):
                if count:
                    pipe.recv()
                slot[: samples.size] = samples.ravel()
                pipe.send((small, samples.shape))
        except Exception as error:
            pipe.send(error)
        pipe.recv()
        pipe.send(None)
