"""A property-based test and regression harness for vLLM. docs/api.md describes these names."""

from vllm_harness.strategies.lazy import lazy_exports

_EXPORTS = {
    "HarnessError": "errors",
    "Outcome": "records.outcome",
    "Session": "runner.session",
    "Trial": "records.trial",
    "Violation": "records.finding",
    "resolve_target": "targets.resolve",
    "rule": "suites.config.oracles.rules",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
