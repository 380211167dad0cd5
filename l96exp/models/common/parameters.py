"""Parameter types that several models share."""

from typing import Annotated

from pydantic import Field

Examples = Annotated[int | None, Field(ge=20, description="Training examples")]
Reach = Annotated[int | None, Field(ge=0, le=16, description="Observed neighbours on each side of a ring's site")]
TrainSteps = Annotated[
    int | None,
    Field(ge=1, le=10**8, description="Optimizer steps of `lstm`, `delay_net`'s multi-step network or the initializer"),
]
Width = Annotated[int | None, Field(ge=2, le=4096, description="Units in a layer")]
