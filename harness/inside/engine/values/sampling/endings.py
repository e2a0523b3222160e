"""Judges where an answer ends, why it says that it did, and its text."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_harness.inside.engine.values.breaches import Breach
from vllm_harness.inside.engine.values.sampling.replies import Reply
from vllm_harness.strategies.engine.grammars import GRAMMARS


def _whole_text(reply: Reply) -> str | None:
    tokens = reply.completion.tokens
    is_hidden = tokens and tokens[-1] in reply.ask.stops and not reply.ask.sampling.include_stop_str_in_output
    shown = tokens[:-1] if is_hidden else tokens
    # A tokenizer may treat the first token of a text otherwise than one that follows the prompt.
    return reply.decode(shown) if reply.decode([*reply.ask.prompt[-1:], *shown]) is not None else None


def _stop_string_at(reply: Reply, text: str) -> int:
    """Return where the stop string first ends after `min_tokens`, or -1."""
    ask = reply.ask
    protected = len(reply.decode(reply.completion.tokens[: ask.sampling.min_tokens]) or "")
    return text.find(ask.stop_string, max(0, protected - len(ask.stop_string) + 1)) if ask.stop_string else -1


def ends_where_asked(reply: Reply) -> Iterator[Breach]:
    ask, given, text = reply.ask, reply.completion, _whole_text(reply)
    tokens, said = given.tokens, (given.finish_reason, given.stop_reason)
    if len(tokens) > ask.max_tokens:
        yield Breach("max_tokens", f"the answer has {len(tokens)} tokens, where max_tokens={ask.max_tokens}")
    for at, token in enumerate(tokens[:-1]):
        if token in ask.stops:
            feature = "stop_token_ids" if token in ask.stop_tokens else "ignore_eos"
            yield Breach(feature, f"the answer goes on after token {at}, which should end it")
    reasons: list[tuple[str, int | str | None]]
    if text is not None and _stop_string_at(reply, text) >= 0:
        feature, reasons = "stop", [("stop", ask.stop_string)]
    elif tokens and tokens[-1] in ask.stops:
        feature = "stop_token_ids" if tokens[-1] in ask.stop_tokens else "ignore_eos"
        reasons = [("stop", tokens[-1]), *[("stop", None)] * (tokens[-1] in ask.eos)]
    else:
        feature = "ignore_eos" if tokens and tokens[-1] in ask.eos else "max_tokens"
        reasons = [("length", None)] * (len(tokens) == ask.max_tokens)
    if text is None and ask.stop_string:
        reasons.append(("stop", ask.stop_string))
    if said not in reasons:
        wanted = f"it should be {reasons[0]}" if reasons else "nothing ends it there"
        yield Breach(
            feature, f"the answer ends after {len(tokens)} of {ask.max_tokens} tokens as {said}; {wanted}"
        )


def text_is_its_tokens(reply: Reply) -> Iterator[Breach]:
    if (text := _whole_text(reply)) is None:
        return
    cut = _stop_string_at(reply, text)
    kept = len(reply.ask.stop_string) * reply.ask.sampling.include_stop_str_in_output
    if reply.completion.text != (wanted := text[: cut + kept] if cut >= 0 else text):
        yield Breach(
            "stop" if reply.ask.stop_string else "detokenize",
            f"the text is {reply.completion.text!r}, and should be {wanted!r}",
        )


def follows_its_grammar(reply: Reply) -> Iterator[Breach]:
    name, given = reply.ask.sampling.grammar, reply.completion
    if not (held := given.tokens[reply.grammar_start() :]):
        return
    text = reply.decode(held)
    bare = "".join(text.split()) if text and name == "json" else text
    is_cut = given.finish_reason == "length"
    if bare is None or not any(
        whole.startswith(bare) if is_cut else whole == bare for whole in GRAMMARS[name].texts
    ):
        yield Breach(
            "structured_outputs", f"the {name} grammar does not allow {held if text is None else text!r}"
        )
