"""Where each built-in kernel's adapter is. Importing this imports no torch, so the controller may."""

import pkgutil
from typing import Any

ADAPTERS = {
    "unified": "unified:unified",
    "unified_diffkv": "unified:unified_diffkv",
    "decode": "decode:decode",
    "mla_decode": "decode:decode",
    "mla_verify": "decode:mla_verify",
    "prefill": "prefill:prefill",
    "prefix_prefill": "prefill:prefix_prefill",
    "chunked_prefill": "prefill:chunked_prefill",
    "merge": "merging:merge",
    "cp_correction": "merging:cp_correction",
    "cache_write": "cache_write:cache_write",
    "TRITON_ATTN": "triton_backend:triton_attn",
    "TRITON_ATTN_encoder": "triton_backend:triton_attn_encoder",
    "TRITON_MLA": "mla_backend:triton_mla",
    "flash_attention": "libraries:flash_attention",
    "flashinfer": "libraries:flashinfer",
}


def load_adapter(kernel: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{ADAPTERS[kernel]}")
