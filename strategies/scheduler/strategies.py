"""Traces for Hypothesis: as a strategy, and as a state machine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, get_args

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from vllm_harness.strategies.plain import suggestion
from vllm_harness.strategies.scheduler import builder
from vllm_harness.strategies.scheduler.actions import Action
from vllm_harness.strategies.scheduler.builder import LAYOUTS, Choose
from vllm_harness.strategies.scheduler.case import LayerKind, Trace

Layouts = Sequence[Sequence[LayerKind]]


def _choosing(draw: st.DrawFn) -> Choose:
    return lambda choices: choices[draw(st.integers(0, len(choices) - 1))]


def engines(*, layouts: Layouts = LAYOUTS) -> st.SearchStrategy[Trace]:
    """Traces with no steps. A layout is the kinds of a model's layers, such as `("full", "sliding")`."""
    if not layouts or not all(layouts):
        raise ValueError("layouts needs a layout, and each layout a layer")
    for kind in (kind for layout in layouts for kind in layout if kind not in get_args(LayerKind)):
        raise ValueError(f"unknown kind of layer {kind!r}; {suggestion(kind, get_args(LayerKind))}")
    return st.composite(lambda draw: builder.build_engine(_choosing(draw), layouts))()


def traces(*, layouts: Layouts = LAYOUTS, max_steps: int = 30) -> st.SearchStrategy[Trace]:
    if max_steps < 1:
        raise ValueError(f"max_steps is {max_steps}; it must be at least 1")
    idle = engines(layouts=layouts)
    return st.composite(lambda draw: builder.build_trace(_choosing(draw), draw(idle), max_steps))()


class SchedulerMachine(RuleBasedStateMachine):
    """Its rules write a trace. Subclass it, and have `check` run the trace on a target and assert."""

    LAYOUTS: ClassVar[Layouts] = LAYOUTS

    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace()

    def check(self, trace: Trace) -> None:
        raise NotImplementedError("a subclass of SchedulerMachine must define check(self, trace)")

    def take(self, step: Action) -> None:
        self.trace = self.trace.replace(steps=(*self.trace.steps, step))

    def teardown(self) -> None:
        if self.trace.steps:
            self.check(self.trace)

    @initialize(data=st.data())
    def start_engine(self, data: st.DataObject) -> None:
        self.trace = data.draw(engines(layouts=self.LAYOUTS))

    @rule(data=st.data())
    def add_request(self, data: st.DataObject) -> None:
        engine, earlier = self.trace, self.trace.requests
        self.take(data.draw(st.composite(lambda draw: builder.build_add(_choosing(draw), engine, earlier))()))

    @precondition(lambda self: self.trace.steps)
    @rule(data=st.data())
    def step(self, data: st.DataObject) -> None:
        self.take(data.draw(st.composite(lambda draw: builder.build_step(_choosing(draw), self.trace))()))

    @precondition(lambda self: self.trace.steps)
    @rule(data=st.data())
    def abort(self, data: st.DataObject) -> None:
        earlier = self.trace.requests
        self.take(data.draw(st.composite(lambda draw: builder.build_abort(_choosing(draw), earlier))()))

    @precondition(lambda self: self.trace.steps)
    @rule(reset=st.composite(lambda draw: builder.build_reset(_choosing(draw)))())
    def reset_prefix_cache(self, reset: Action) -> None:
        self.take(reset)

    @precondition(lambda self: self.trace.steps and self.trace.connector)
    @rule(transfer=st.composite(lambda draw: builder.build_transfer(_choosing(draw)))())
    def end_transfer(self, transfer: Action) -> None:
        self.take(transfer)
