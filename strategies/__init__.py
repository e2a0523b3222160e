"""What to try: case types, GPU and model profiles, and Hypothesis strategies."""

from vllm_harness.strategies.lazy import lazy_exports

_EXPORTS = {
    "EngineCase": "engine.case",
    "engine_cases": "engine.strategies",
    "SchedulerMachine": "scheduler.strategies",
    "Trace": "scheduler.case",
    "traces": "scheduler.strategies",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
