"""XNNPACK's plans for one method: the variants of its graph, in the order in which they pay."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cache

from torch.fx import GraphModule, Node

from deploykit.backends.interface import Plan, PlanSpace
from deploykit.backends.xnnpack.kernels.units import find_units
from deploykit.backends.xnnpack.lowering.legalize import legalize, limit_table_fusion
from deploykit.backends.xnnpack.planning.tile_offers import may_take_winograd_form
from deploykit.backends.xnnpack.planning.variant import Setting, Variant
from deploykit.formats.manifest import PlanSummary
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.formats.plan import MethodPlan, PlanMismatchError
from deploykit.graph.builder import copy_module
from deploykit.graph.nodes import arguments, aten, stable_names
from deploykit.quantization.embeddings import Embeddings, table_formats, with_tables_in
from deploykit.quantization.passes import Passes, source_names
from deploykit.quantization.transforms.bases import Equalized
from deploykit.quantization.transforms.smoothing import best_offers

_GELU_SUBSTITUTION_DB = 45.0  # Up to this floor, erf may stand in for GELU's tanh form.
# Tables may cause half of the error that a plan may have. Unless size is what matters, they may
# also cause only an eighth of what the floors allow, which leaves the rest to the layers.
_SPARE_DB, _SPARE_AT_THE_FLOORS_DB = 3.0, 9.0
# A change of basis also helps static int8, and spares the casts around a layer left in float.
_FURTHER_WORTH = 3
_CLEAR_GAIN_DB = 0.5  # Two simulations of equally good plans can differ by this much.
_COSTLIEST = 1e30  # Nothing is calibrated for a plan in fp32, so it has no estimate.


class XnnpackPlans(PlanSpace):
    def __init__(self, module: GraphModule, formats: AllowedFormats, setting: Setting) -> None:
        self._module, self._formats, self._setting = module, formats, setting
        self._schedule = setting.judge.schedule
        # Each of these takes seconds or minutes, and every later ladder can use it again.
        self._legal, self._tables = cache(self._make_legal), cache(self._make_tables)
        self._tables_db, self._plain = cache(self._simulate_tables), cache(self._make_plain)
        self._free = cache(self._with_free_passes)
        self._smoothed: dict[Variant, Variant | None] = {}

    def ladders(self, need_db: float, formats: AllowedFormats) -> Iterator[Sequence[Plan]]:
        """If the cheapest plan fails, the passes that cost no time follow, and then smoothing."""
        if formats.only_fp32 or need_db == math.inf:
            yield [*self._tiled_in_fp32(formats, need_db), self._in_fp32()]
            return
        plain = self._plain(*self._start(need_db, formats))
        if not self._may_change_weights(formats):
            yield from plain.ladders(formats)
            return
        yield [cheapest := plain.ladders(formats)[0][0]]
        free, passes = self._free(plain)
        yield from free.ladders(formats)
        if free not in self._smoothed:
            self._smoothed[free] = self._with_smoothing(free, passes, formats, need_db)
        # Rounding that is fitted to the data can do worse on a sample that is unlike the others.
        gain_db = free.ladders(formats)[0][0].headroom_db - cheapest.headroom_db
        unfitted = plain if passes.compensates and not gain_db > _CLEAR_GAIN_DB else None
        for variant in filter(None, (self._smoothed[free], unfitted)):
            yield from variant.ladders(formats)

    def replay(self, stored: MethodPlan) -> Plan:
        if (exact := self._in_fp32()).stored == stored.model_copy(update={"shapes": ()}):
            return exact
        if stored.passes and not self._schedule.held_out:
            raise PlanMismatchError("it fits the weights to calibration data, and there is none")
        plain = self._plain(stored.exact_gelu, stored.tables)
        passes = Passes(
            stored.passes, self._schedule.distinct_calibration, self._setting.is_thorough
        )
        graph = passes.apply(plain.graph.module)
        graph = passes.smoothed(graph, passes.stored_bases(graph.module, stored.bases))
        variant = Variant(graph, plain.tables, stored, self._setting)
        return variant.replay(self._formats)

    def bar_fp16(self, plan: Plan, nodes: Collection[Node]) -> None:
        units = find_units(plan.graph.graph)
        names = stable_names(unit.head for unit in units)
        self._setting.barred_from_fp16.update(names[it.head] for it in units if it.output in nodes)

    def _start(self, need_db: float, formats: AllowedFormats) -> tuple[bool, NumberFormat | None]:
        """Decides whether GELU must be exact, and finds the smallest format for the tables."""
        gelus = self._module.graph.find_nodes(op="call_function", target=aten.gelu.default)
        is_exact = self._setting.judge.floors.min_sqnr_db + need_db > _GELU_SUBSTITUTION_DB
        is_exact &= any(arguments(node)["approximate"] == "tanh" for node in gelus)
        for precision in table_formats(self._module, formats):
            least_db = 0 if precision is NumberFormat.INT4 else _SPARE_AT_THE_FLOORS_DB
            if self._tables_db(is_exact, precision) >= max(least_db, need_db + _SPARE_DB):
                return is_exact, precision
        return is_exact, None

    def _may_change_weights(self, formats: AllowedFormats) -> bool:
        """Whether weights may be fitted to the data, of which there must be some.

        Shared weights must stay alike, and 4-bit rounding weighs outlier channels by itself.
        """
        only_weights = NumberFormat.INT4 in formats and formats.keeps_activations
        fits = self._schedule.held_out and formats.quantizes_weights
        return fits and not (formats.shared or only_weights)

    def _tiled_in_fp32(self, formats: AllowedFormats, need_db: float) -> list[Plan]:
        """Returns the cheapest plan, if it gives any layer Winograd's form."""
        units = find_units(self._legal(True).graph) if self._setting.with_winograd else []
        if need_db == math.inf or not any(map(may_take_winograd_form, units)):
            return []
        cheapest = self._plain(True, None).ladders(formats)[0][0]
        return [] if cheapest.is_exact else [cheapest]

    def _in_fp32(self) -> Plan:
        graph, summary = self._legal(True), PlanSummary(layer_precisions={"fp32": 1.0})
        names = stable_names(unit.head for unit in find_units(graph.graph)).values()
        stored = MethodPlan(exact_gelu=True, formats=dict.fromkeys(names, NumberFormat.FP32))
        return Plan(graph, {}, stored, lambda: summary, lambda: copy_module(graph), cost=_COSTLIEST)

    def _make_legal(self, exact_gelu: bool) -> GraphModule:
        return legalize(copy_module(self._module), exact_gelu=exact_gelu)

    def _make_tables(self, exact_gelu: bool, precision: NumberFormat | None) -> Embeddings:
        return with_tables_in(self._legal(exact_gelu), precision)

    def _simulate_tables(self, exact_gelu: bool, precision: NumberFormat) -> float:
        return self._setting.judge.simulated(self._tables(exact_gelu, precision).module).headroom_db

    def _make_plain(self, exact_gelu: bool, precision: NumberFormat | None) -> Variant:
        tables = self._tables(exact_gelu, precision)
        module = copy_module(tables.module)
        module = limit_table_fusion(module) if NumberFormat.INT8 in self._formats else module
        made_by = MethodPlan(exact_gelu=exact_gelu, tables=precision)
        return Variant(Equalized(module), tables, made_by, self._setting)

    def _with_free_passes(self, plain: Variant) -> tuple[Variant, Passes]:
        module, is_thorough = plain.graph.module, self._setting.is_thorough
        passes = Passes.worth_trying(
            module, self._schedule.distinct_calibration, is_thorough=is_thorough
        )
        if (graph := passes.apply(module)).module is module:
            return plain, passes
        made_by = plain.made_by.model_copy(update={"passes": tuple(passes.names)})
        return Variant(graph, plain.tables, made_by, self._setting), passes

    def _with_smoothing(
        self, free: Variant, passes: Passes, formats: AllowedFormats, need_db: float
    ) -> Variant | None:
        """Smooths the tensors where that seems to save more than it costs, if there are any."""
        module, estimated = free.graph.module, free.worth_of_exact_inputs(formats, need_db)
        worth = {source: _FURTHER_WORTH * amount for source, amount in estimated.items()}
        names = source_names(module)
        offers = passes.offers(module, self._setting.cpu.change_of_basis) if names and worth else {}
        if not (bases := best_offers(offers, worth)):
            return None
        forms = {names[source]: basis.form for source, basis in bases.items()}
        made_by = free.made_by.model_copy(update={"passes": tuple(passes.names), "bases": forms})
        return Variant(passes.smoothed(free.graph, bases), free.tables, made_by, self._setting)
