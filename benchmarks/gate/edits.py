"""`check --since` on changes to vLLM that do no harm: that it finds nothing, and how long it takes.

python benchmarks/gate/edits.py harmless [OPTIONS OF CHECK]
python benchmarks/gate/edits.py refactorings [OPTIONS OF CHECK]
python benchmarks/gate/edits.py times [OPTIONS OF CHECK]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vllm_harness.files.reports import read_report
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.resolve import resolve_target
from vllm_harness.targets.target import PINNED_RELEASE

CONFIG, LIMITS, ARGUMENTS = "vllm/config/vllm.py", "vllm/config/scheduler.py", "vllm/engine/arg_utils.py"
SCHEDULER, HELPERS = "vllm/v1/core/sched/scheduler.py", "vllm/v1/core/sched/utils.py"
MERGE, GEMMA = "vllm/v1/attention/ops/triton_merge_attn_states.py", "vllm/model_executor/models/gemma3.py"
ISL = "scheduler_reserve_full_isl"

# An edit is a file, a text, and what takes its place everywhere. Those marked touch a known finding.
HARMLESS = {
    "a comment": [(HELPERS, "# Note(arpera):", "# Note:")],
    "another layout": [
        (GEMMA, "x = self.act_fn(gate_up)", "x = self.act_fn(\n            gate_up,\n        )")
    ],
    "a renamed variable in a kernel": [(MERGE, "out_se", "total")],
    "a renamed method and its override": [
        (file, "_update_after_schedule", "_advance")
        for file in (SCHEDULER, "vllm/v1/core/sched/async_scheduler.py")
    ],
    "a renamed method (known)": [(CONFIG, "_set_cudagraph_sizes", "_choose_cudagraph_sizes")],
    "a function moved to another file": [
        (HELPERS, "def remove_all(", "def _unused("),
        (SCHEDULER, "import check_stop, remove_all\n", "import check_stop\n"),
        (
            SCHEDULER,
            "\nclass Scheduler(",
            "\ndef remove_all(a, b):\n    return [x for x in a if x not in b]\n\n\nclass Scheduler(",
        ),
    ],
    "a new option": [
        (LIMITS, f"    {ISL}: bool", f'    log_waits: bool = False\n    """Log waits."""\n\n    {ISL}: bool'),
        (ARGUMENTS, f"    {ISL}: bool", f"    log_waits: bool = SchedulerConfig.log_waits\n    {ISL}: bool"),
        (ARGUMENTS, f"{ISL}=self.{ISL},", f"{ISL}=self.{ISL}, log_waits=self.log_waits,"),
        (
            ARGUMENTS,
            '        scheduler_group.add_argument("--watermark"',
            '        scheduler_group.add_argument("--log-waits", **scheduler_kwargs["log_waits"])\n'
            '        scheduler_group.add_argument("--watermark"',
        ),
    ],
    "a reworded refusal": [(LIMITS, "be greater than or equal to max_num_seqs", "not be below max_num_seqs")],
    "a reworded assert (known)": [
        (CONFIG, "Microbatching currently only supports", "Microbatches need one of")
    ],
    "a new line in the log": [
        (
            LIMITS,
            "        if self.long_prefill_token_threshold > max_model_len:",
            '        logger.debug("Checked")\n        if self.long_prefill_token_threshold > max_model_len:',
        ),
    ],
}
MODELS, LAYERS = "vllm/model_executor/models", "vllm/model_executor/layers"
REFACTORINGS = {
    "a renamed variable in a model": [(f"{MODELS}/qwen3.py", "q_by_head", "queries")],
    "an index for an unpacking": [
        (f"{MODELS}/llama.py", "x, _ = self.gate_up_proj(x)", "x = self.gate_up_proj(x)[0]")
    ],
    "the same constant by another formula": [
        (f"{MODELS}/llama.py", "self.head_dim**-0.5", "pow(self.head_dim, -1 / 2)")
    ],
    "a function for a method": [(f"{LAYERS}/rotary_embedding/base.py", "freqs.cos()", "torch.cos(freqs)")],
    "an outer product for an einsum": [
        (f"{LAYERS}/rotary_embedding/base.py", 'torch.einsum("i,j -> ij", t,', "torch.outer(t,")
    ],
    "a chain taken apart": [
        (
            f"{LAYERS}/logits_processor.py",
            "logits.tanh_().mul_(self.soft_cap)",
            "logits.tanh_(); logits *= self.soft_cap",
        )
    ],
    "the factors of a product swapped": [
        (
            f"{MODELS}/gemma2.py",
            "self.embed_tokens(input_ids) * self.normalizer",
            "self.normalizer * self.embed_tokens(input_ids)",
        )
    ],
    "the terms of a sum swapped in a kernel": [(MERGE, "p_se + s_se", "s_se + p_se")],
    "a division in place in the sampler": [
        ("vllm/v1/worker/gpu/sample/gumbel.py", "logits = logits / temp\n", "logits /= temp\n")
    ],
    "a comparison turned round in the scheduler": [
        (
            HELPERS,
            "last_token_id == sampling_params.eos_token_id",
            "sampling_params.eos_token_id == last_token_id",
        )
    ],
}
TIMED = {
    "one model file": [(GEMMA, "gate_up, _ = self.gate_up_proj(x)", "gate_up = self.gate_up_proj(x)[0]")],
    "one kernel": [(MERGE, "p_se + s_se", "s_se + p_se")],
    "one backend": [
        (
            "vllm/v1/attention/backends/triton_attn.py",
            "= attn_metadata.num_actual_tokens",
            "= attn_metadata.num_actual_tokens + 0",
        )
    ],
    "the scheduler": [
        (
            HELPERS,
            "last_token_id == sampling_params.eos_token_id",
            "sampling_params.eos_token_id == last_token_id",
        )
    ],
    "one config class": [
        ("vllm/config/lora.py", "self.max_cpu_loras < self.max_loras", "self.max_loras > self.max_cpu_loras")
    ],
}


def edited(target, edits):
    texts = {file: (target.package.parent / file).read_text() for file, _, _ in edits}
    for file, old, new in edits:
        assert old in texts[file], f"{file} has no {old!r}"
        texts[file] = texts[file].replace(old, new)
    return edited_target(target, texts)


def check(title, release, edits, options):
    """Gives the exit status. The CPU time includes that of the workers."""
    sides = ["--vllm", edited(release, edits).name, "--since", release.name, "--base", release.name]
    with tempfile.TemporaryDirectory() as folder:
        began, before, path = time.monotonic(), sum(os.times()[2:4]), Path(folder, "report.json")
        command = [sys.executable, "-m", "vllm_harness.cli", "check", *sides, *options, "--json", path]
        status = subprocess.run(command, cwd=folder).returncode
        cases = {name: suite.cases for name, suite in read_report(path).suites.items()}
    seconds = f"{time.monotonic() - began:.0f} s, {sum(os.times()[2:4]) - before:.0f} CPU s"
    print(f"== {title}: exit status {status} after {seconds}; {cases}", flush=True)
    return status


def main():
    mode, *options = sys.argv[1:] or [""]
    together = {"harmless": HARMLESS, "refactorings": REFACTORINGS}
    if mode not in (*together, "times"):
        return __doc__
    release = resolve_target(PINNED_RELEASE)
    if mode in together:
        edits = [edit for own in together[mode].values() for edit in own]
        return check("all ten", release, edits, options)
    return max(check(title, release, edits, options) for title, edits in TIMED.items())


if __name__ == "__main__":
    sys.exit(main())
