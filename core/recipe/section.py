"""What all sections of a recipe share."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("needs a number")
    return value


Count = Annotated[int, BeforeValidator(_refuse_boolean), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_refuse_boolean), Field(ge=0)]
Positive = Annotated[float, BeforeValidator(_refuse_boolean), Field(gt=0)]
NonNegative = Annotated[float, BeforeValidator(_refuse_boolean), Field(ge=0)]
Share = Annotated[float, BeforeValidator(_refuse_boolean), Field(ge=0, le=1)]
KernelSetting = Literal["auto", "triton", "torch"]
ComputeType = Literal["auto", "float32", "bfloat16"]


class Section(BaseModel):
    """A section of a recipe. The docstring under each field is its entry in the recipe reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )
