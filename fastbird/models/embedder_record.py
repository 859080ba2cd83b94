"""What a run or a model records of the embedder that it contains."""

from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from fastbird import limits
from fastbird.audio.windows import fill_out
from fastbird.files.folders import Record, StoredFile

SampleRate = Annotated[int, Field(ge=limits.SAMPLE_RATES[0], le=limits.SAMPLE_RATES[1])]
Samples = Annotated[int, Field(gt=0, le=limits.WINDOW_SAMPLES)]
NOTICE = "NOTICE.txt"


class EmbedderSource(Record):
    name: str  # of the user's file
    sha256: str
    sample_rate: SampleRate
    window_samples: Samples
    licence: str | None  # where it is known

    @property
    def seconds(self) -> float:
        return self.window_samples / self.sample_rate

    def input_for(self, window: np.ndarray, sample_rate: int) -> np.ndarray:  # to [1, window_samples]
        import soxr  # which training needs only with an embedder

        if sample_rate != self.sample_rate:
            window = soxr.resample(window, sample_rate, self.sample_rate)
        return fill_out(window, self.window_samples)[None]

    @property
    def notice(self) -> str:
        licence = f"licence, {self.licence}," if self.licence else "licence"
        return f"contains {self.name}, whose {licence} applies to it"


class StoredEmbedder(Record):
    source: EmbedderSource
    width: PositiveInt
    classes: NonNegativeInt  # of its own classifier, if it has one
    graph: StoredFile
    weights: StoredFile
