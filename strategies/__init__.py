"""What to try: case types, GPU and model profiles, and Hypothesis strategies."""

from vllm_harness.strategies.lazy import lazy_exports

_EXPORTS = {
    "DistributionCase": "speculative.sampler_cases",
    "EngineCase": "engine.case",
    "KernelCase": "kernel.case",
    "quantization_configs": "engine.run_strategies",
    "Request": "engine.requests",
    "requests": "engine.run_strategies",
    "request_lists": "engine.run_strategies",
    "Sampling": "engine.sampling",
    "samplings": "engine.run_strategies",
    "RunCase": "speculative.case",
    "VerifyCase": "speculative.sampler_cases",
    "distribution_cases": "speculative.strategies",
    "engine_cases": "engine.strategies",
    "SchedulerMachine": "scheduler.strategies",
    "Trace": "scheduler.case",
    "traces": "scheduler.strategies",
    "kernel_cases": "kernel.strategies",
    "OperatorCase": "operator.case",
    "operator_cases": "operator.strategies",
    "run_cases": "speculative.strategies",
    "verify_cases": "speculative.strategies",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
