"""The result of one check of `porelab doctor`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DiagnosticResult:
    topic: str
    status: Literal["ok", "note", "problem"]
    message: str
