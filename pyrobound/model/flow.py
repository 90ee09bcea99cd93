"""What each tensor of a run depends on: variables, parameters, and things that no graph can hold."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import torch

from pyrobound.graphs.mixed import unused_name
from pyrobound.model import operations
from pyrobound.model.rows import RowLayout, counts_rows, crosses_rows, mixes_rows, row_picked, varies_by_row
from pyrobound.model.running import Run, Site
from pyrobound.model.tape import TapedTensor

# In a shorter frame, a constant as long as the frame is more likely a table of coefficients than a column.
FEWEST_TELLING_ROWS = 20


@dataclass(frozen=True)
class Flow:
    """What reaches a tensor.

    `sites` and `columns` are its per-row causes, and `shared` the parameters. `lengths` holds the sizes that its row
    dimension may have, and `picks` the single rows that it took. `pooled` is the step that mixed rows, and `stray` the
    per-row tensor that came from no site or input. `gaps` holds the columns of which it knows only what is missing.
    """

    sites: frozenset[str] = frozenset()
    columns: frozenset[str] = frozenset()
    shared: frozenset[TapedTensor] = frozenset()
    lengths: frozenset[int] = frozenset()
    picks: frozenset[int] = frozenset()
    pooled: TapedTensor | None = None
    stray: TapedTensor | None = None
    gaps: frozenset[str] = frozenset()

    @property
    def per_row(self) -> bool:
        """Whether any variable reaches the tensor."""
        return bool(self.sites or self.columns or self.gaps)


def merged(flows: Iterable[Flow]) -> Flow:
    """All that reaches any of several tensors."""
    flows = list(flows)
    if len(flows) == 1:
        return flows[0]
    return Flow(
        frozenset().union(*(flow.sites for flow in flows)),
        frozenset().union(*(flow.columns for flow in flows)),
        frozenset().union(*(flow.shared for flow in flows)),
        frozenset().union(*(flow.lengths for flow in flows)),
        frozenset().union(*(flow.picks for flow in flows)),
        next((flow.pooled for flow in flows if flow.pooled), None),
        next((flow.stray for flow in flows if flow.stray), None),
        frozenset().union(*(flow.gaps for flow in flows)),
    )


def _used_by_element(run: Run) -> set[int]:
    """The ids of the tensors that a distribution or a call takes element by element."""
    calls = {*operations.ELEMENTWISE, *operations.RESHAPES, *operations.LOOKUPS, "repeat_interleave"} - {"alias"}
    used = [step.parents for step in run.steps if step.operation in calls] + [site.reads for site in run.sites]
    return {id(step.tensor) for steps in used for step in steps if isinstance(step.tensor, torch.nn.Parameter)}


class Flows:
    """The flow into every step of a run. `variables` holds the steps of the sites that are not parameters.

    Those in `indexed` are tables, from which a variable picks each row's element.
    """

    def __init__(self, run: Run, rows: RowLayout, columns: Collection[str], frame_length: int) -> None:
        self.run, self.rows, self.columns = run, rows, columns
        self.sizes = [size for size in (rows.size, *rows.levels) if size and size > 1]
        self.group_sizes = list(self.sizes)
        if frame_length >= FEWEST_TELLING_ROWS:
            self.sizes.append(frame_length)
        self.sites = {site.step: site for site in run.sites}
        self.times = {step: time for time, step in enumerate(run.steps)}
        self.recorded: dict[TapedTensor, list[Site]] = {}
        for site in run.sites:
            if site.kind == "deterministic" and site.given and site.given.operation not in ("site", "input"):
                self.recorded.setdefault(site.given, []).append(site)
        self.noises: dict[TapedTensor, str] = {}
        for step in run.steps:
            if step.operation == "random":
                taken = [*columns, *(site.name for site in run.sites), *self.noises.values()]
                self.noises[step] = unused_name(f"random draw at {step.place}", taken)
        self._mixing: dict[TapedTensor, bool] = {}
        self._selectors: dict[TapedTensor, frozenset[str]] = {}
        self._subsets: set[int] = set()
        self.variables: set[TapedTensor] = set()
        self.indexed: set[TapedTensor] = set()
        self._spread = _used_by_element(run)
        # A site can turn out to be per-row only when it is used, so the pass is repeated until none does.
        known = None
        while known != (len(self.variables), len(self._subsets)):
            known = len(self.variables), len(self._subsets)
            self._flows: dict[TapedTensor, Flow] = {}
            for step in run.steps:
                self._flows[step] = self._flow(step)

    def into(self, *steps: TapedTensor, reader: Site | None = None) -> Flow:
        """What reaches whoever reads these steps.

        A tensor that was also recorded by `pyro.deterministic` stands both for that site and for the site's causes,
        since the model does not say whether an intervention on the site would reach its other readers.
        """
        flows = [self._flows[step] for step in steps]
        for site in (site for step in steps for site in self.recorded.get(step, ())):
            if site is reader:
                break
            if site.step in self.variables:
                flows.append(Flow(sites=frozenset([self.rows.variable(site.name)])))
        return merged(flows)

    def _flow(self, step: TapedTensor) -> Flow:
        if step.operation == "input":
            return Flow(columns=frozenset(self.run.inputs[step].columns), lengths=frozenset([len(step.tensor)]))
        if step.operation == "site":
            return self._site(self.sites[step])
        if step.operation == "random":
            if self.rows.size is None or self.rows.looped or self._lengths(step):
                self.variables.add(step)
            return self._source(step, self.noises[step])
        if step in self.run.indices:
            return Flow(stray=step if len(step.tensor) in (*self.sizes, *self.rows.batches) else None)
        parents = self._parents(step)
        flow = self.into(*parents)
        if step.cells is not None and step.cells.numel():
            copied = frozenset(self.run.columns[cell] for cell in step.cells.unique().tolist())
            selectors = self._selectors.get(parents[0], frozenset()) | self.into(*parents[1:]).columns
            flow, self._selectors[step] = replace(flow, columns=copied | selectors), selectors
        if step.operation in ("isnan", "isfinite") and parents[0].cells is not None:
            flow = replace(flow, columns=frozenset(), gaps=flow.gaps | flow.columns)
        if not flow.per_row:
            return self._without_variables(step, flow)
        if self.rows.size is None:
            return flow
        self._note_lookup(step)
        return flow if flow.pooled else self._across_rows(step, flow, self.rows.size)

    def _parents(self, step: TapedTensor) -> tuple[TapedTensor, ...]:
        """The step's parents, less any index that only says which rows are in hand."""
        if step.operation not in (*operations.LOOKUPS, "__setitem__"):
            return step.parents
        table, *rest = step.parents
        sizes = {self.rows.size, *self.rows.batches, *self.rows.levels}.intersection(table.tensor.shape)

        def is_idle(index: TapedTensor) -> bool:
            if self._is_plate_index(index):
                return bool(sizes) or bool(self._flows[table].stray)
            return not self._flows[index].per_row and any(counts_rows(index.tensor, size or 0) for size in sizes)

        return table, *(index for index in rest if not is_idle(index))

    def _is_plate_index(self, step: TapedTensor) -> bool:
        return step in self.run.indices or step.origin in self.run.indices

    def _lengths(self, step: TapedTensor) -> frozenset[int]:
        site = self.sites.get(step)
        if site and (site.name in self.rows.shared or (site.kind == "param" and self.rows.shared_constants)):
            return frozenset()
        if site and self.rows.levels and (dims := self.rows.row_dims(site)):
            return frozenset([math.prod(step.tensor.shape[dim] for dim in dims)])
        # A minibatch is often as long as a layer is wide, so a site of that length counts only inside its plate.
        plated = step not in self.sites or any(name in self.run.batches for name, _ in self.sites[step].plates)
        batches = self.rows.batches if plated else ()
        return frozenset(step.tensor.shape) & {self.rows.size or -1, *self._subsets, *self.rows.levels, *batches}

    def _source(self, step: TapedTensor, name: str) -> Flow:
        if step not in self.variables:
            return Flow(shared=frozenset([step]))
        if name in self.rows.looped:
            variable, row = self.rows.looped[name]
            return Flow(sites=frozenset([variable]), picks=frozenset([row]))
        return Flow(sites=frozenset([name]), lengths=self._lengths(step))

    def _site(self, site: Site) -> Flow:
        reads = self.into(*site.reads, reader=site)
        observes = site.given is not None and self._flows[site.given].per_row
        # A handler can give one value to a site that the model draws for each row.
        is_fixed = site.kind == "sample" and site.given and any(name in self.rows.plates for name, _ in site.plates)
        has_rows = (
            bool(self._lengths(site.step) or is_fixed)
            and not site.shared
            and (self.rows.size != 1 or bool(site.plates))
        )
        if site.kind == "param":
            is_variable = has_rows and not self._is_weight(site.step)
        elif site.kind == "deterministic":
            is_variable = site.name in self.columns and (self.rows.size is None or bool(site.plates) or has_rows)
        else:
            is_variable = has_rows or self.rows.size is None
        # A prior that is centred on a summary of the data is still a prior.
        is_prior = site.kind == "sample" and reads.pooled and not (reads.sites or reads.lengths or reads.picks)
        if is_variable or (reads.per_row and not is_prior) or observes or site.name in self.rows.looped:
            self.variables.add(site.step)
        flow = self._source(site.step, site.name)
        if site.step not in self.variables:
            # What was computed from parameters passes them on, in case it is later indexed by row.
            return merged([flow, reads]) if site.kind == "deterministic" else replace(flow, stray=reads.stray)
        if site.kind == "deterministic" and self.rows.variable(site.name) not in self.columns:
            # A summary that is only recorded does no harm, so its faults count only where they reach a column.
            return replace(flow, picks=flow.picks | reads.picks, pooled=reads.pooled, stray=reads.stray)
        return flow

    def _without_variables(self, step: TapedTensor, flow: Flow) -> Flow:
        if flow.stray or self._is_weight(step):
            return flow
        if self.rows.size and self._deals_out(step, flow):
            self._promote(flow)
        stretched = any(source in self.sites and self.sites[source].shared for source in flow.shared)
        if self.rows.shared_constants and all(map(self._is_cleared, flow.shared)):
            return flow
        sizes = self.group_sizes if flow.shared and self.rows.size else self.sizes
        value = self.run.overwritten.get(step, step.tensor)
        if stretched or "empty" in step.operation or not any(varies_by_row(value, size) for size in sizes):
            return flow
        if flow.shared and self.rows.size:
            self._promote(flow)
            return flow
        return flow if flow.shared else replace(flow, stray=step)

    def _is_weight(self, step: TapedTensor) -> bool:
        """Whether it is a module's parameter that only layers use, so that its size says nothing of the rows."""
        return isinstance(step.tensor, torch.nn.Parameter) and id(step.tensor) not in self._spread

    def _deals_out(self, step: TapedTensor, flow: Flow) -> bool:
        """Whether the step gives a plate's draws to rows by their position. A few rows may all get the same one."""
        if not any(source in self.sites and self.sites[source].plates for source in flow.shared):
            return False
        indices = self._parents(step)[1:] if step.operation in operations.LOOKUPS else ()
        return step.operation == "repeat_interleave" or any(
            index.tensor.shape == (self.rows.size,) for index in indices
        )

    def _is_cleared(self, source: TapedTensor) -> bool:
        """Whether the source was among those whose elements differed while the rows stayed identical."""
        return source in self.sites and not self._lengths(source)

    def _promote(self, flow: Flow) -> None:
        """Rows get different values from these parameters, so they are hidden causes."""
        # In `mean + spread * offsets` only the offsets differ.
        vectors = [source for source in flow.shared if source.tensor.numel() > 1]
        self.variables.update(vectors if vectors or flow.per_row else flow.shared)

    def _note_lookup(self, step: TapedTensor) -> None:
        if step.operation not in operations.LOOKUPS or len(step.parents) < 2:
            return
        table, *indices = step.parents[::-1] if step.operation == "embedding" else step.parents
        if self.into(*indices).per_row and not self._flows[table].lengths:
            self._promote(self._flows[table])
            self.indexed |= self._flows[table].shared

    def _across_rows(self, step: TapedTensor, flow: Flow, size: int) -> Flow:
        """Follow the row dimension through a call."""
        shape, name = step.tensor.shape, step.operation
        if flow.picks and size in shape and (name in ("stack", "cat", "tensor", "__setitem__")):
            parts = [self._flows[parent].picks for parent in step.parents if self._flows[parent].picks]
            places = [row_picked(step, size)] if name == "__setitem__" else range(size)
            if parts == [{place} for place in places]:
                return replace(flow, picks=frozenset(), lengths=frozenset([size]))
        if not flow.lengths:
            return replace(flow, lengths=frozenset(shape) & {size})
        if self._filters(step):
            self._subsets.update({shape[0]} - {1})
            return replace(flow, lengths=frozenset(shape[:1]))
        if name in operations.LOOKUPS and any(map(self._is_plate_index, step.parents[1:])):
            return replace(flow, lengths=frozenset(shape) & {*flow.lengths, *self.rows.batches})
        if self.rows.levels:
            # Sizes cannot tell groups from features, so mixing that keeps the count is left to `perturbation`.
            is_pooled = any(step.tensor.numel() % length for length in flow.lengths if length)
            return replace(flow, lengths=frozenset(), pooled=step) if is_pooled else flow
        if kept := flow.lengths & frozenset(shape):
            if step not in self._mixing:
                per_row = [parent for parent in step.parents if self._flows[parent].lengths]
                self._mixing[step] = any(
                    crosses_rows(step, per_row, length) or mixes_rows(step, per_row, length)
                    for length in kept - (self._subsets - {size})
                )
            return replace(flow, lengths=kept, pooled=step if self._mixing[step] else None)
        if name in operations.RESHAPES and size > 1:
            lengths = frozenset(length for length in shape if length % size == 0)
            return replace(flow, lengths=lengths, pooled=None if lengths else step)
        if (row := row_picked(step, size)) is not None:
            return replace(flow, lengths=frozenset(), picks=flow.picks | {row})
        return replace(flow, lengths=frozenset(), pooled=step if size > 1 else None)

    def _filters(self, step: TapedTensor) -> bool:
        """Whether the step keeps the rows that pass a test."""
        if not step.tensor.dim():
            return False
        if step.operation in operations.FILTERS or (step.operation == "where" and len(step.parents) == 1):
            return step.tensor.dtype == torch.long or step.operation != "where"
        return step.operation == "__getitem__" and any(
            index.tensor.dtype == torch.bool and self._flows[index].lengths for index in step.parents[1:]
        )
