"""A worker's handler that times a trace: as the suite plays it, or as a bare loop over the scheduler does."""

import collections
import copy
import sys
import time
from pathlib import Path

from vllm_harness.inside.engine.asserts import swap_code
from vllm_harness.inside.scheduler.breach import Broken
from vllm_harness.inside.scheduler.handler import SchedulerHandler
from vllm_harness.records.outcome import Outcome

CALLS = ("schedule", "update_from_output", "update_draft_token_ids", "finish_requests", "reset_prefix_cache")


class TimedScheduler(SchedulerHandler):
    def __init__(self, setup):
        super().__init__(setup)
        if setup["loop"] == "bare":  # without the marks that count lines
            for name, module in list(sys.modules.items()):
                if name.startswith("vllm.v1.core.") and "_harness_lines_run" in vars(module):
                    swap_code(module, compile(Path(module.__file__).read_bytes(), module.__file__, "exec"))

    def run(self, case):
        from vllm_harness.inside.scheduler.player import Player

        try:
            player = Player(case, core := self.engines.start(case))
            if self.setup["loop"] == "suite":
                seconds = timed(player.play)
            else:
                calls = recorded(core, player)
                Player(case, again := self.engines.start(case))
                seconds = timed(lambda: replay(again, calls))
        except (Exception, Broken):
            return Outcome("refused", "serve")
        return Outcome("accepted", "serve", facts={"seconds": seconds, "steps": player.worker.steps})


def timed(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def recorded(core, player):
    """What the engine core asked of its scheduler, with the worker's answers ready made."""
    calls, depth = [], [0]

    def record(owner, name):
        method = getattr(owner, name)

        def call(*arguments):
            if not depth[0]:
                calls.append((name, copy.deepcopy(arguments[name == "update_from_output" :])))
            depth[0] += 1
            try:
                return method(*arguments)
            finally:
                depth[0] -= 1

        setattr(owner, name, call)

    for name in (*CALLS, "reset_encoder_cache"):
        record(core.scheduler, name)
    record(core, "preprocess_add_request")
    player.play()
    return calls


def replay(core, calls):
    scheduler, batches = core.scheduler, collections.deque()
    for name, arguments in calls:
        if name == "schedule":
            batches.append(scheduler.schedule(*arguments))
        elif name == "update_from_output":
            scheduler.update_from_output(batches.popleft(), *arguments)
        elif name == "preprocess_add_request":
            scheduler.add_request(core.preprocess_add_request(*arguments)[0])
        else:
            getattr(scheduler, name)(*arguments)
