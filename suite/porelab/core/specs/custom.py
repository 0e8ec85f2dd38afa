"""The spec of a run that calls a user's function."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, JsonValue

from porelab.core.specs.base import Parent, Spec


class CustomSpec(Spec):
    """Call `function(seed=..., parent=..., **arguments)`, and store the numbers that it returns.

    The parent may be a run of any kind.
    """

    parent_kinds = None

    kind: Literal["custom"] = "custom"
    function: str
    gpu: bool = False
    arguments: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def needs_gpu(self) -> bool:
        return self.gpu

    @property
    def user_code(self) -> tuple[str, str]:
        return "function", self.function

    def get_method_name(self, parents: Sequence[Parent]) -> str:
        return self.function.rpartition(":")[2]
