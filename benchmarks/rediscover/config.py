"""Configuration bugs that vLLM shipped and later fixed."""

from bug import Bug

VALUES = ("--values",)

BUGS = [
    Bug("47060", "config", r"(?s)fail-open.*(triton_mla|triton_decode).*cannot compile", "0.25.1", "0.26.0"),
    Bug(
        "49777",
        "config",
        r"(?s)assert-guard.*verify_with_parallel_config.*decode-context",
        "0.26.0",
        "0.27.1",
    ),
    Bug("48848", "config", r"(?s)fail-open.*gemma4_mtp|fail-open.*cannot be multiplied", "0.26.0", "0.29.0"),
    Bug("53028", "config", r"(?s)out-of-bounds.*_lora_expand_kernel.*32-bit overflow", "0.26.0", "0.29.0"),
    Bug("54782", "config", r"(?s)fail-open.*[Pp]iecewise", "0.29.0", "0.30.0"),
    Bug("54338", "config", r"(?s)fail-open.*same bytes.*kv-cache-dtype", "0.32.0", "0.33.0"),
    Bug(
        "51561",
        "config",
        r"(?s)fail-open.*out of bounds.*use_heterogeneous_vocab",
        "0.32.0",
        "0.33.0",
        VALUES,
    ),
    Bug("39273", "config", r"(?s)mismatch.*hybrid.*ngram", "0.29.0", "0.32.0", VALUES),
    Bug("55600", "config", r"(?s)mismatch.*hybrid.*dflash", "0.29.0", "0.32.0", VALUES),
]
