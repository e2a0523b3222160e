"""The facts of an engine case. Each record has those of the stages before it."""

from typing import Any, TypedDict

from vllm_harness.gpu.log import KernelFault

Settings = dict[str, Any]  # every field and property of vLLM's config, by its dotted path


class EngineFacts(TypedDict):
    """Whatever the verdict."""

    informed: list[str]  # what vLLM logged below the level of a warning
    raised_first: list[tuple[str, int]]  # guards whose errors vLLM caught, and turned into the last one
    restart_with_env: dict[str, str]  # variables that the case sets, and that vLLM read on import


class ConfigFacts(EngineFacts):
    settings: Settings
    unreadable: dict[str, str]  # the error of each property that cannot be read


class AttentionLayer(TypedDict):
    backend: str
    heads: int | None
    builder_heads: int | None
    kv_heads: int | None
    head_size: int | None
    mla: bool
    cache_format: str | None
    cache_dtype: str | None


class Built(TypedDict):
    captured: list[str]  # the graph modes whose capture began
    piecewise_capture: bool
    compiled_submodule: bool
    breakable_graphs: bool
    weight_bytes: int
    attention: list[AttentionLayer]  # one for each distinct kind
    drafter: str | None  # a digest of it


class BuildFacts(ConfigFacts, Built):
    pass


class Memory(TypedDict):
    """In bytes, for each GPU."""

    weights: int
    kv_cache: int
    available: int


class DeviceLog(TypedDict):
    launches: dict[str, int]  # by Triton kernel
    shared_memory: dict[str, int]  # of those that may need much
    operators: list[str]  # compiled ones, whose host code ran
    not_run: list[str]  # what has no stand-in
    not_computed: list[str]  # what gave no values
    kernel_faults: list[KernelFault]


class Served(DeviceLog):
    not_compiled: list[str]  # backends whose kernels are not Triton
    sampled: list[str]  # repeated work of which only a part was done
    traced: bool  # by Dynamo
    traffic: dict[str, int]  # how often each kind of step really happened
    sent_requests: dict[str, int]  # by kind, less those that we aborted
    finished_requests: dict[str, int]
    refused_requests: list[str]  # for a reason that lies in the command or the model
    idle_adapters: list[str]  # those of --lora-modules that no layer took weights from
    server_options: list[str]  # those of the command that only the HTTP server reads
    checkpoints: list[str]  # "model" and "draft", if their outlines went through vLLM's loader
    memory: Memory
    kv_cache_tokens: int


class ServeFacts(BuildFacts, Served):
    pass
