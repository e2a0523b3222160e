"""Fixed requests in which each feature of sampling changes the answer, so that a fault in it shows.

A few allowed tokens make repeats likely, which penalties need, and put wide gaps between the likeliest ones.
"""

from __future__ import annotations

from typing import Any

from vllm_harness.strategies.engine.requests import Request
from vllm_harness.strategies.engine.sampling import Sampling


def _asking(prompt: int, new: int, alphabet: int = 0, arrives: int = 0, **features: Any) -> Request:
    return Request(prompt, new, arrives=arrives, alphabet=alphabet, sampling=Sampling(**features))


_PENALTIES = (
    _asking(40, 8, repetition_penalty=0.25),
    _asking(2, 8, repetition_penalty=8.0, allowed_tokens=16),
    _asking(6, 8, alphabet=8, presence_penalty=2.0),
    _asking(6, 10, alphabet=3, frequency_penalty=1.0),
)
_MASKS = (
    _asking(5, 3, logit_bias=-20.0),
    _asking(5, 3, logit_bias=6.0, arrives=1),
    _asking(5, 3, bad_word=1),
    _asking(5, 6, alphabet=3, bad_word=2),
    _asking(5, 4, alphabet=3, bad_word=3, decoys=True),
)
_ENDINGS = (
    _asking(5, 6, stop_token=3),
    _asking(5, 4, stop_token=2, decoys=True, include_stop_str_in_output=True),
    _asking(5, 5, stop_token=1, min_tokens=2, decoys=True),
    _asking(5, 6, stop_string=2),
    _asking(5, 6, stop_string=3, streamed=True, decoys=True),
    _asking(5, 4, stop_string=1, min_tokens=1, include_stop_str_in_output=True),
    _asking(5, 4, stop_string=1, min_tokens=2),
    _asking(5, 6, eos="forced", min_tokens=2),
    _asking(5, 3, eos="ignored"),
)
_DRAWS = (
    _asking(4, 8, temperature=2.0, n=3, seed=7),
    _asking(4, 8, temperature=0.1, n=2, streamed=True),
    _asking(4, 12, temperature=2.0, top_k=2, allowed_tokens=6, n=7),
    _asking(4, 8, temperature=1.0, top_p=0.1, arrives=2),
    _asking(4, 8, temperature=0.5, min_p=0.3),
)
_REPORTS = (
    _asking(7, 3, temperature=0.5, logprobs=3, prompt_logprobs=2, frequency_penalty=1.0),
    _asking(4, 3, temperature=1.0, logprobs=0, prompt_logprobs=0, streamed=True),
    _asking(3, 3, beams=2),
)
GRAMMAR_REQUESTS = (
    _asking(3, 8, grammar="choice"),
    _asking(3, 12, grammar="regex", temperature=1.0),
    _asking(3, 16, grammar="json", temperature=1.0, arrives=1),
)
# After reasoning, a step may accept both its end and the first tokens of the answer.
DRAFTED_GRAMMAR_REQUESTS = tuple(
    _asking(32, 12, alphabet=2, grammar="json", temperature=1.0, seed=seed) for seed in range(1, 7)
)
FEATURE_REQUESTS = (*_PENALTIES, *_MASKS, *_ENDINGS, *_DRAWS, *_REPORTS, *GRAMMAR_REQUESTS)
# Their texts repeat, so drafts are accepted, and a feature has to act in the middle of a step.
DRAFTED_REQUESTS = (
    _asking(24, 12, alphabet=2, frequency_penalty=0.5),
    _asking(24, 12, alphabet=3, repetition_penalty=2.0, presence_penalty=1.0, logprobs=2),
    _asking(24, 12, alphabet=3, bad_word=2),
    _asking(24, 12, alphabet=2, stop_token=6, min_tokens=5),
    _asking(24, 12, alphabet=2, stop_string=5, streamed=True),
    _asking(24, 12, alphabet=3, temperature=1.5, top_k=2, seed=3),
    _asking(24, 7, alphabet=2, eos="forced", min_tokens=4),
    GRAMMAR_REQUESTS[-1],
)
# A rotary base shows only between distant positions, and a norm's epsilon only in a faint token.
# The first two also share whole blocks of any usual size.
CONSTANT_REQUESTS = (
    Request(prompt=300, shared=130),
    Request(prompt=131, shared=130, arrives=2),
    Request(prompt=3, faint=2),
)
