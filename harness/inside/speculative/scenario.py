"""Serves a run case's requests on an engine, and gathers the facts that the oracles judge."""

from __future__ import annotations

import collections
import itertools
import random
from dataclasses import dataclass, field

import torch

from vllm_harness.inside.engine.values.sampling.serving import FeatureServing
from vllm_harness.inside.engine.values.serving import Serving
from vllm_harness.inside.errors import place_of_class
from vllm_harness.inside.speculative.engine import Engine
from vllm_harness.inside.speculative.likelihoods import Likelihoods
from vllm_harness.inside.speculative.watch import DrafterWatch, Proposal
from vllm_harness.kernels.sketches import sketch
from vllm_harness.records.facts.outputs import Sketch
from vllm_harness.records.facts.speculative import Acceptance, DrafterFacts, LogitGap, RunFacts, ServedRequest
from vllm_harness.records.facts.values import BreachOfFeature
from vllm_harness.strategies.speculative.case import Request, RunCase

_IDLE_STEPS = 200  # with no new token, after which the engine has stalled
_FRESH_PREFILLS = 6


@dataclass
class _Served:
    request: Request
    prompt: list[int]
    seed: int
    stop_token: int | None
    tokens: list[int] = field(default_factory=list)
    finished: bool = False
    proposals: list[Proposal] = field(default_factory=list)
    scripted: tuple[int, float] | None = None  # how many of the last drafts were right, and by what lead
    drafted_up_to: int = 0


class Scenario:
    """It leaves the engine changed, so use each engine, or each copy of one, for a single scenario."""

    def __init__(self, engine: Engine, case: RunCase) -> None:
        self._engine, self._case = engine, case
        self._served = [
            _Served(request, prompt, (case.seed << 16) + index, self._stop_token(request, prompt))
            for index, (request, prompt) in enumerate(case.prompts(engine.vocab, engine.max_length - 1))
        ]
        self._by_id: dict[str, _Served] = {}
        self._seen: collections.Counter[str] = collections.Counter()
        self._acceptances: list[Acceptance] = []
        self._draft_likelihoods = Likelihoods()

    def run(self) -> RunFacts:
        watch = DrafterWatch(self._engine, self._on_proposal) if self._engine.speculator else None
        self._engine.scramble_kv_cache(seed=1)
        self._serve()
        has_ended = all(served.finished for served in self._served)
        outputs = Likelihoods()
        answered, breaches = self._serve_sampled(watch) if has_ended and self._case.sampled else (0, [])
        facts: RunFacts = {
            "requests": [self._compare_with_reference(served, outputs) for served in self._served],
            "output_likelihoods": outputs.fit(),
            "seen": {**self._engine.seen, **self._seen},
            "near_tie": self._engine.target.near_tie,
            "where": place_of_class(type(self._engine.speculator or self._engine.runner)),
            "outputs": self._outputs(),
            "with_features": answered,
            "breaches": breaches,
        }
        if watch and has_ended:
            whole: DrafterFacts = {
                **facts,
                "logit_gaps": self._compare_with_fresh_prefills(watch),
                "acceptances": self._acceptances,
                "draft_likelihoods": self._draft_likelihoods.fit(),
                "stray_tokens": watch.stray_tokens,
                "foreign_blocks": sorted(watch.placement.foreign_blocks),
                "position_offsets": sorted(watch.placement.position_offsets),
                "step_offsets": sorted(watch.placement.step_offsets),
            }
            return whole
        return facts

    def _serve_sampled(self, watch: DrafterWatch | None) -> tuple[int, list[BreachOfFeature]]:
        """Serve and judge them as the config suite does. Blocks and positions are still watched."""
        if watch:
            watch.on_proposal = lambda _: None
        target, serving = self._engine.target, Serving(self._engine.front, self._case.engine_case())
        features = FeatureServing(
            serving, serving.together(), target.reference, target.precision, target.near_tie / 2
        )
        breaches = [*serving.breaches, *features.breaches()]
        return features.answered, breaches

    def _outputs(self) -> list[Sketch]:
        proposals = [item for served in self._served for item in served.proposals if not item.near_limit]
        logits = [item.logits.flatten() for item in proposals if item.logits is not None]
        tokens = {
            "the drafts": [token for item in proposals for token in item.drafts],
            "the tokens": [token for served in self._served for token in served.tokens],
        }
        return [
            *([sketch("the drafter's logits", torch.cat(logits), torch.bfloat16)] if logits else []),
            *(sketch(name, torch.tensor(own, dtype=torch.int64)) for name, own in tokens.items()),
        ]

    def _stop_token(self, request: Request, prompt: list[int]) -> int | None:
        if request.stop_at is None:
            return None
        count = min(request.stop_at + 1, self._engine.max_length - len(prompt))
        return self._engine.target.greedy(prompt, count)[0][-1]

    def _serve(self) -> None:
        llm, idle = self._engine.llm, 0
        arrivals = collections.deque(
            sorted(enumerate(self._served), key=lambda item: item[1].request.arrival)
        )
        step = 0
        while (arrivals or llm.has_unfinished_requests()) and idle < _IDLE_STEPS:
            if not llm.has_unfinished_requests():
                step = max(step, arrivals[0][1].request.arrival)
            while arrivals and arrivals[0][1].request.arrival <= step:
                self._add(*arrivals.popleft())
            step, idle = step + 1, idle + 1
            for output in llm.step():
                served, idle = self._served[int(output.request_id)], 0
                served.tokens, served.finished = list(output.outputs[0].token_ids), output.finished

    def _add(self, index: int, served: _Served) -> None:
        name = self._engine.add_request(
            str(index),
            served.prompt,
            max_tokens=self._limit(served),
            temperature=served.request.temperature,
            seed=served.seed,
            stop_token_ids=[] if served.stop_token is None else [served.stop_token],
            ignore_eos=True,
        )
        self._by_id[name] = served

    def _limit(self, served: _Served) -> int:
        return min(served.request.max_tokens, self._engine.max_length - len(served.prompt))

    def _on_proposal(self, proposal: Proposal) -> list[int] | None:
        served = self._by_id[proposal.request]
        self._seen["drafts verified"] += proposal.verified
        self._seen["drafts accepted"] += proposal.accepted
        if served.scripted and proposal.verified:
            right, lead = served.scripted
            expected = min(right, proposal.verified)
            self._acceptances.append({"expected": expected, "accepted": proposal.accepted, "lead": lead})
        served.scripted = None
        if not proposal.drafts:
            return None
        served.proposals.append(proposal)
        if served.request.temperature:
            self._weigh_drafts(served, proposal)
        return self._scripted_drafts(served, proposal) if served.request.script else None

    def _scripted_drafts(self, served: _Served, proposal: Proposal) -> list[int]:
        """The target's own next tokens, with one wrong. Those after it must be refused all the same."""
        script = served.request.script
        right = min(script[(len(served.proposals) - 1) % len(script)], len(proposal.drafts))
        drafts, lead = self._engine.target.greedy(proposal.prefix, len(proposal.drafts))
        if right < len(drafts):
            drafts[right] = (drafts[right] + 1) % self._engine.vocab
        served.scripted = right, lead
        return drafts

    def _weigh_drafts(self, served: _Served, proposal: Proposal) -> None:
        # vLLM keys its noise by position, so only the first draw at each is surely independent of the past.
        steps = [
            step
            for step, token in enumerate(proposal.drafts)
            if 0 <= token < self._engine.vocab and len(proposal.prefix) + step >= served.drafted_up_to
        ]
        served.drafted_up_to = max(served.drafted_up_to, len(proposal.prefix) + len(proposal.drafts))
        drawn = self._engine.speculator.draft_logits is not None  # and not the argmax
        if proposal.logits is None or proposal.near_limit or not (drawn and steps):
            return
        logits = proposal.logits / served.request.temperature
        self._draft_likelihoods.add(logits[steps], [proposal.drafts[step] for step in steps])
        if steps[0] == 0:
            twin = self._engine.sample_as_target(proposal.logits[0], proposal.slot, len(proposal.prefix) - 1)
            self._draft_likelihoods.add_twin(logits[0], proposal.drafts[0], twin)

    def _compare_with_reference(self, served: _Served, likelihoods: Likelihoods) -> ServedRequest:
        tokens = list(itertools.takewhile(lambda token: 0 <= token < self._engine.vocab, served.tokens))
        logits = self._engine.target.reference.logits(served.prompt + tokens)[len(served.prompt) - 1 : -1]
        if served.request.temperature and tokens:
            likelihoods.add(logits / served.request.temperature, tokens)
        values, indices = logits.topk(2)
        return {
            "greedy": not served.request.temperature,
            "tokens": served.tokens,
            "finished": served.finished,
            "limit": self._limit(served),
            "stop_token": served.stop_token,
            "best": indices[:, 0].tolist(),
            "leads": (values[:, 0] - values[:, 1]).tolist(),
            "shortfalls": (values[:, 0] - logits[range(len(tokens)), tokens]).tolist(),
        }

    def _compare_with_fresh_prefills(self, watch: DrafterWatch) -> list[LogitGap]:
        """Each request's last proposal, which carries all the state before it, and then some others."""
        usable = [list(filter(self._is_comparable, served.proposals)) for served in self._served]
        earlier = [proposal for proposals in usable for proposal in proposals[:-1]]
        random.Random(self._case.seed).shuffle(earlier)
        chosen = [*(proposals[-1] for proposals in usable if proposals), *earlier][:_FRESH_PREFILLS]
        self._engine.scramble_kv_cache(seed=2)
        gaps = []
        for number, proposal in enumerate(chosen):
            fresh = self._fresh_proposal(watch, proposal, f"fresh-{number}")
            gaps += _logit_gaps(proposal, fresh) if fresh else []
        return gaps

    def _is_comparable(self, proposal: Proposal) -> bool:
        """A drafter that works while the target verifies has not seen the drafts that were accepted.

        Under graphs it may also draft one way after a prefill, and another after decoding.
        """
        has_graphs = self._engine.config.compilation_config.cudagraph_mode.name != "NONE"
        follows_path = self._engine.drafts_while_verifying() and (proposal.accepted or has_graphs)
        return proposal.logits is not None and not proposal.near_limit and not follows_path

    def _fresh_proposal(self, watch: DrafterWatch, proposal: Proposal, name: str) -> Proposal | None:
        """What the drafter proposes for that prefix when it is alone, and sees it for the first time."""
        served, llm = self._by_id[proposal.request], self._engine.llm
        made: list[Proposal] = []
        watch.on_proposal = made.append
        request = self._engine.add_request(
            name,
            list(proposal.prefix[:-1]),
            cache_salt=name,
            allowed_token_ids=[proposal.prefix[-1]],
            max_tokens=len(proposal.drafts) + 2,  # vLLM does not draft for a request that is about to end
            temperature=served.request.temperature,
            seed=served.seed,
            ignore_eos=True,
        )
        for _ in range(_IDLE_STEPS):
            llm.step()
            if first := next((item for item in made if item.request == request), None):
                break
        llm.abort_request([name])
        return first


def _logit_gaps(served: Proposal, fresh: Proposal) -> list[LogitGap]:
    """One for each draft, up to the first that the two chose differently: later ones follow from it."""
    if served.logits is None or fresh.logits is None:
        return []
    gaps: list[LogitGap] = []
    for step, (ours, theirs) in enumerate(zip(served.logits, fresh.logits, strict=False)):
        gap = torch.where(ours == theirs, 0, ours - theirs).abs().nan_to_num(nan=1e9, posinf=1e9).max()
        gaps.append({"prefix": len(served.prefix), "draft": step, "gap": float(gap)})
        if served.drafts[step] != fresh.drafts[step]:
            break
    return gaps
