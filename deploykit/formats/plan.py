"""A plan as a recipe stores it: all that decides which kernels a program runs."""

from pydantic import Field

from deploykit.formats.number_format import NumberFormat
from deploykit.support.documents import Record
from deploykit.support.errors import BadInputError

KEPT_BY_RECIPE = "the recipe's plan has it so"
WINOGRAD = "winograd"  # The name of the rule that allows Winograd's forms.


class LayerForm(Record):
    """How a convolution is written in other ops."""

    # In Winograd's form, so many results along the height and the width share their products. A
    # tile of one result stands for a pointwise convolution that has all its pixels in one row.
    tile: tuple[int, int]
    transforms: NumberFormat
    products: NumberFormat


class MethodPlan(Record):
    """It holds no weights and no ranges, so it also serves a retrained model."""

    shapes: tuple[tuple[int, ...], ...] = ()  # The sizes of the inputs that the rules were run for.
    without_rules: tuple[str, ...] = ()  # The search found the graph better without these.
    exact_gelu: bool = False  # Otherwise GELU's erf form stands in for its tanh form.
    passes: tuple[str, ...] = ()  # What was done to the graph before it was quantized, in order.
    bases: dict[str, str] = Field(default_factory=dict)  # How smoothing changed each layer's input.
    tables: NumberFormat | None = None  # The format of large embedding tables.
    formats: dict[str, NumberFormat] = Field(default_factory=dict)  # By kernel.
    forms: dict[str, LayerForm] = Field(default_factory=dict)  # By kernel too.


class StoredPlan(Record):
    deploykit_version: str
    # A digest of the weights' shapes, and of whether there was data.
    made_for: str = ""
    rewrite: bool
    # The rules depend on the formats that the plan could choose from, and on the one to prefer.
    allowed: tuple[NumberFormat, ...]
    named: NumberFormat | None = None
    methods: dict[str, MethodPlan]
    # By how much failed trials raised the search's aim, and by how much the plan passed in
    # simulation. None stands for infinity.
    extra_db: float | None = None
    headroom_db: float | None = None


class PlanMismatchError(BadInputError):
    """A stored plan cannot be applied to this model."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The recipe's plan does not fit the model: {cause}.",
            "Give the model and the kind of data that it was made for, or add --replan.",
        )
        self.cause = cause
