"""Judges the log-probabilities that come with an answer. They are the model's own, before any feature."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from vllm_harness.inside.engine.values.breaches import Breach, miscount
from vllm_harness.inside.engine.values.sampling.replies import Listed, Reply


def _faults(
    reply: Reply, rows: Sequence[Listed], tokens: Sequence[int], first_row: int, count: int
) -> Iterator[str]:
    for at, (listed, token) in enumerate(zip(rows, tokens, strict=False)):
        true, slack = reply.logits[first_row + at].log_softmax(0), 2 * reply.error
        if token not in listed or not count <= len(listed) <= count + 1:
            yield f"entry {at} lists {len(listed)} tokens, and should list {count} and the text's own"
        for other, (value, rank) in () if first_row + at in reply.tied else listed.items():
            if not abs(value - true[other]) <= slack:
                yield f"entry {at} gives token {other} {value:.3g}, and the model {true[other]:.3g}"
            least, most = (
                int((true > true[other] + slack).sum()) + 1,
                int((true >= true[other] - slack).sum()),
            )
            if not least <= rank <= most or (other != token and least > count):
                yield f"entry {at} ranks token {other} as {rank}, where its rank is from {least} to {most}"


def logprobs_are_the_models(reply: Reply) -> Iterator[Breach]:
    ask, given = reply.ask, reply.completion
    if (count := ask.sampling.prompt_logprobs) is not None:
        yield from miscount("prompt_logprobs", len(given.prompt_logprobs), len(ask.prompt) - 1)
        faults = _faults(reply, given.prompt_logprobs, ask.prompt[1:], 0, count)
        yield from (Breach("prompt_logprobs", fault) for fault in faults)
    # The constraints of a grammar are applied to the logits themselves.
    if (count := ask.sampling.logprobs) is not None and not ask.sampling.grammar:
        yield from miscount("logprobs", len(given.logprobs), len(given.tokens))
        faults = _faults(reply, given.logprobs, given.tokens, reply.row_of(0), count)
        yield from (Breach("logprobs", fault) for fault in faults)
        total = sum(
            row.get(token, (math.nan,))[0] for row, token in zip(given.logprobs, given.tokens, strict=False)
        )
        if not math.isclose(total, given.cumulative_logprob or 0, rel_tol=1e-4, abs_tol=1e-4):
            yield Breach(
                "logprobs",
                f"cumulative_logprob is {given.cumulative_logprob}, and they add up to {total:.4g}",
            )
