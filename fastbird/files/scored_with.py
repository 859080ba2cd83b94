"""What `predict` notes of its model, beside a scores table."""

from pathlib import Path
from typing import Self

from pydantic import ValidationError

from fastbird.errors import FastbirdError
from fastbird.files.folders import Record, write_bytes


class ScoredWith(Record):
    """The defaults stand in for a table that has no such note."""

    name: str | None = None
    identity: str | None = None
    sample_rate: int = 32_000
    low_hz: float = 0.0
    high_hz: float = 16_000.0

    @classmethod
    def read(cls, table: Path) -> Self:
        try:
            return cls.model_validate_json(note_beside(table).read_bytes()) if note_beside(table).is_file() else cls()
        except ValidationError as error:
            raise FastbirdError(f"{note_beside(table)} is damaged. Delete it, or predict again.") from error

    def write(self, table: Path) -> None:
        write_bytes(note_beside(table), self.model_dump_json().encode())


def note_beside(table: Path) -> Path:
    return table.with_name(f".{table.name}.fastbird-model")
