"""The types of the parameters that evaluators pass on to the engine."""

from typing import Annotated

from msgspec import Meta

from manifests.spec import Positive, Precision

Dtype = Annotated[
    Precision,
    Meta(
        description="float32, bfloat16, float16, bf16-mixed (float32 weights under bfloat16 autocast), "
        "or tf32 (float32 with a GPU's coarser, faster products)"
    ),
]
Context = Annotated[
    Positive | None, Meta(description="The most tokens that a model reads at once; by default, the most that all can")
]
Stride = Annotated[
    Positive | None, Meta(description="How far each window moves along a longer row; by default, the whole context")
]
