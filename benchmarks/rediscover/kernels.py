"""Kernel bugs that vLLM shipped and later fixed."""

from bug import Bug

BUGS = [
    Bug(
        "56579",
        "kernels",
        r"unified_attention .* is nan .*features: .*extreme_scores.*softcap",
        "0.30.0",
        "0.31.0",
    ),
    Bug(
        "47305",
        "kernels",
        r"unified_attention .* is nan .*features: nan_filler, non_causal",
        "0.24.0",
        "0.25.1",
    ),
    Bug("47671", "kernels", r"out-of-bounds.*triton_decode_attention.*high_pages", "0.24.0", "0.25.1"),
]
