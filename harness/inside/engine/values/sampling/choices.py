"""Judges each token that was chosen: it is allowed, and it is the best, or could have been drawn."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vllm_harness.inside.engine.values.breaches import Breach
from vllm_harness.inside.engine.values.sampling.replies import Reply

FALSE_ALARM = 1e-9  # of each statistical test
_SHIFTS = ("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty")


def _forbidden(reply: Reply, at: int) -> dict[str, Tensor]:
    """Return a mask of the tokens that each feature rules out at that index."""
    ask, tokens = reply.ask, torch.arange(reply.logits.shape[1])

    def among(listed: Sequence[int]) -> Tensor:
        return torch.isin(tokens, torch.tensor(listed, dtype=torch.int64))

    before, lead = reply.completion.tokens[:at], ask.bad_word[:-1]
    return {
        "allowed_token_ids": ~among(ask.allowed) & bool(ask.allowed),
        "bad_words": among(ask.bad_word[-1:]) & (not lead or before[-len(lead) :] == lead),
        "min_tokens": among(list(ask.stops)) & (at < ask.sampling.min_tokens),
    }


def _scores(reply: Reply, at: int, without: str = "") -> Tensor:
    """Return the logits as the request's features leave them, before the temperature."""
    ask, scores = reply.ask, reply.logits[reply.row_of(at)].double().clone()
    sampling = ask.sampling.without(*filter(None, [without]))
    for token, bias in ask.bias.items() if without != "logit_bias" else ():
        scores[token] += bias
    counts = torch.tensor(reply.completion.tokens[:at], dtype=torch.int64).bincount(minlength=len(scores))
    seen = counts > 0
    seen[ask.prompt] = True  # the other two penalties leave the prompt out
    penalty = sampling.repetition_penalty
    scores = torch.where(seen, torch.where(scores > 0, scores / penalty, scores * penalty), scores)
    scores -= sampling.presence_penalty * (counts > 0) + sampling.frequency_penalty * counts
    for mask in _forbidden(reply, at).values():
        scores[mask] = -math.inf
    return scores


def _slack(reply: Reply) -> float:
    """Return how far rounding may move one score from another."""
    penalty = reply.ask.sampling.repetition_penalty
    return 2 * reply.error * max(penalty, 1 / penalty)


def _free_choices(reply: Reply) -> Iterator[tuple[int, int]]:
    for at, token in enumerate(reply.completion.tokens[: reply.grammar_start()]):
        if reply.row_of(at) not in reply.tied:
            yield at, token


def obeys_masks(reply: Reply) -> Iterator[Breach]:
    for at, token in enumerate(reply.completion.tokens):
        for feature, mask in _forbidden(reply, at).items():
            if mask[token]:
                yield Breach(feature, f"token {at} of the answer is {token}, which {feature} rules out")


def greedy_takes_the_best(reply: Reply) -> Iterator[Breach]:
    def shortfall(at: int, token: int, without: str = "") -> float:
        return float((scores := _scores(reply, at, without)).max() - scores[token])

    ask = reply.ask
    for at, token in () if ask.sampling.temperature else _free_choices(reply):
        if (size := shortfall(at, token)) > _slack(reply):
            used = [
                name
                for name in _SHIFTS
                if name in ask.sampling.features() or (name == "logit_bias" and ask.bias)
            ]
            ignored = [name for name in used if shortfall(at, token, name) <= _slack(reply)]
            masks = [
                name
                for name, is_used in (
                    ("bad_words", ask.bad_word),
                    ("min_tokens", ask.sampling.min_tokens),
                    ("allowed_token_ids", ask.allowed),
                )
                if is_used
            ]
            hint = f"; it is the best if {ignored[0]} is left out" if ignored else ""
            yield Breach(
                [*ignored, *used, *masks, "temperature"][0],
                f"greedy token {at} of the answer scores {size:.3g} below the best{hint}",
            )


def _kept(reply: Reply, scores: Tensor, slack: float) -> dict[str, Tensor]:
    """Return the tokens that are left after each filter in turn: with a positive slack those that may be,
    and with a negative one those that surely are."""
    sampling = reply.ask.sampling

    def before_top_p(slack: float) -> tuple[Tensor, Tensor]:
        floor = sampling.temperature * math.log(sampling.min_p) if sampling.min_p else -math.inf
        likely = scores.isfinite() & (scores + slack >= scores.max() + floor)
        # A token may be kept if it is near the kth, and surely is if it is clear of the next.
        rank = (sampling.top_k or len(scores)) + (slack < 0)
        rival = scores.topk(rank).values[-1] if rank <= len(scores) else -math.inf
        return likely, likely & (scores + slack >= rival)

    likely, top = before_top_p(slack)
    chances = (scores / sampling.temperature).softmax(0)
    weights = chances * before_top_p(abs(slack))[1]
    ordered, order = scores.sort(descending=True)
    above = torch.cat([weights.new_zeros(1), weights[order].cumsum(0)])
    ahead = above[torch.searchsorted(-ordered, -(scores + slack))] - weights * (slack < 0)  # less itself
    share = ahead / chances[top].sum().clamp(min=1e-300)
    fits = share * math.exp(min(50, -slack / sampling.temperature)) < sampling.top_p
    return {"min_p": likely, "top_k": top, "top_p": top & (fits | (sampling.top_p == 1))}


def obeys_filters(reply: Reply) -> Iterator[Breach]:
    sampling = reply.ask.sampling
    for at, token in _free_choices(reply) if sampling.temperature else ():
        scores = _scores(reply, at)
        for feature, kept in _kept(reply, scores, _slack(reply)).items():
            if not kept[token]:
                rank, value = int((scores > scores[token]).sum()) + 1, getattr(sampling, feature)
                yield Breach(
                    feature, f"token {at} of the answer ranks {rank}, which {feature}={value} rules out"
                )


def filters_leave_enough(replies: Sequence[Reply]) -> Iterator[Breach]:
    """Sooner or later, a draw is the poorest token that the filters keep. `replies` are to one request."""
    sampling = replies[0].ask.sampling
    used = [name for name in ("top_k", "top_p", "min_p") if name in sampling.features()]
    never = 0.0  # the logarithm of the chance that no draw so far was
    for reply in replies if used and sampling.temperature else ():
        slack = _slack(reply)
        for at, token in _free_choices(reply):
            scores = _scores(reply, at)
            possible, sure = (_kept(reply, scores, own)["top_p"] for own in (slack, -slack))
            if sure.sum() < 2:
                continue
            if scores[token] <= (poorest := scores[sure].min()):
                return
            weights = scores[possible] / sampling.temperature
            never += math.log1p(-math.exp((poorest - slack) / sampling.temperature - weights.logsumexp(0)))
    if never < math.log(FALSE_ALARM):
        yield Breach(used[0], f"the poorest token that {' and '.join(used)} should keep is never drawn")


def _tails(reply: Reply) -> Iterator[tuple[float, float, float]]:
    """For each draw, bound the logarithm of the chance of a token as poor, of one as good, and of itself."""
    temperature, slack = reply.ask.sampling.temperature, _slack(reply)
    for at, token in _free_choices(reply):
        scores = _scores(reply, at)
        weights = (scores / temperature).log_softmax(0)
        possible, sure = (_kept(reply, scores, own)["top_p"] for own in (slack, -slack))
        whole = torch.maximum(weights[sure].logsumexp(0), weights.max()) - slack / temperature
        poor, good = (
            min(0.0, float(weights[possible & side].logsumexp(0) - whole))
            for side in (scores <= scores[token] + slack, scores >= scores[token] - slack)
        )
        yield poor, good, min(0.0, float(weights[token] - whole))


def _is_beyond_chance(logarithms: Sequence[float]) -> bool:
    """Chernoff's bound on a sum of exponential variables, which these logarithms of chances at most are."""
    total, count = -sum(logarithms), len(logarithms)
    return total == math.inf or (
        total > count and total - count - count * math.log(total / count) > -math.log(FALSE_ALARM)
    )


def draws_fit_the_temperature(replies: Sequence[Reply]) -> Iterator[Breach]:
    """`replies` are all those to one request."""
    if not (temperature := replies[0].ask.sampling.temperature):
        return
    tails = [list(_tails(reply)) for reply in replies]
    for side, how in enumerate(("less", "more")):
        if _is_beyond_chance(draws := [bounds[side] for own in tails for bounds in own]):
            yield Breach(
                "temperature",
                f"{len(draws)} tokens are far {how} likely than temperature={temperature} gives",
            )
    is_one_text = len({tuple(reply.completion.tokens) for reply in replies}) == 1
    if is_one_text and sum(own for _, _, own in tails[0]) * (len(replies) - 1) < math.log(FALSE_ALARM):
        yield Breach("n", f"all {len(replies)} completions are the same")


def beams_are_likely(replies: Sequence[Reply]) -> Iterator[Breach]:
    """`replies` are the beams, the best first."""
    ask, width = replies[0].ask, replies[0].ask.sampling.beams
    if (
        len(
            {
                tuple(reply.completion.tokens)
                for reply in replies
                if len(reply.completion.tokens) == ask.max_tokens
            }
        )
        != width
    ):
        yield Breach("beam_width", f"it does not give {width} different beams of {ask.max_tokens} tokens")
    stated = [reply.completion.cumulative_logprob or 0 for reply in replies]
    if stated != sorted(stated, reverse=True):
        yield Breach("beam_width", "the beams are not in the order of their log-probabilities")
    for reply, total in zip(replies, stated, strict=True):
        rows = [(reply.logits[reply.row_of(at)].log_softmax(0), token) for at, token in _free_choices(reply)]
        if any((row > row[token] + _slack(reply)).sum() >= width for row, token in rows):
            yield Breach("beam_width", f"a beam has a token that is not among the {width} likeliest")
        true = sum(float(row[token]) for row, token in rows)
        if len(rows) == ask.max_tokens and abs(true - total) > _slack(reply) * len(rows):
            yield Breach("beam_width", f"a beam states a log-probability of {total:.3g}, and has {true:.3g}")
