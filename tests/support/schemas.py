"""A schema with a field of each kind."""

import enum
from typing import Literal

import pydantic


class Part(enum.Enum):
    """This docstring is not the question."""

    BRAKE = "brake"
    CHAIN = "chain"


class Repair(pydantic.BaseModel):
    part: Part
    gears: Literal[1, 3, 7] | None = pydantic.Field(None, description="How many gears?")
    safe: bool
    wear: int = pydantic.Field(ge=2, le=5)
    shop: Literal["ours"]
