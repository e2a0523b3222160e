"""Runs the same launches on one of the two Triton executors, and saves what they give: EXECUTOR FILE"""

import contextlib
import sys
from pathlib import Path

executor, file = sys.argv[1:]
if executor == "compiled":
    from vllm_harness.gpu import install

    device, mode = "cuda", install("H100", folder=Path.cwd()).mode("values")
else:
    from vllm_harness.kernels import interpreter

    interpreter.install()
    device, mode = "cpu", contextlib.nullcontext()

import torch  # noqa: E402
import triton  # noqa: E402
import triton.language as tl  # noqa: E402


@triton.jit
def compute(first, second, out, WHAT: tl.constexpr):
    at = 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)
    a, b = tl.load(first + at), tl.load(second + at)
    if WHAT == "cast":
        result = a
    elif WHAT == "arithmetic":
        result = a * b
    elif WHAT == "division":
        result = a // b * 1000 + a % b
    elif WHAT == "wrapping":
        result = (a << 24) * b + (a >> 2)
    elif WHAT == "choice":
        result = tl.where(a > b, tl.minimum(a, 1), tl.maximum(b, a)) + tl.load(first + at, at % 3 == 0, 2)
    elif WHAT == "scan":
        result = tl.cumsum(a, 1) + tl.argmax(b, 1)[:, None]
    elif WHAT == "softmax":
        weights = tl.exp(a - tl.max(a, 1)[:, None])
        result = weights / tl.sum(weights, 1)[:, None]
    elif WHAT == "dot":
        result = tl.dot(a, tl.trans(b), input_precision="ieee")
    else:
        result = tl.load(first + at + 1)
    tl.store(out + at, result)


def launch(what, source, target):
    torch.manual_seed(0)
    if source.is_floating_point:
        inputs = torch.randn(2, 16, 16) * (torch.logspace(-4, 3, 16) if what == "cast" else 1)
    else:
        inputs = 2 * torch.randint(-200, 200, (2, 16, 16)) + 1
    out = torch.zeros(16, 16, dtype=target, device=device)
    compute[(1,)](*(part.to(device, source, copy=True) for part in inputs), out, what)
    return out.cpu().double()


NARROW = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
LAUNCHES = [("cast", torch.float32, dtype) for dtype in (*NARROW, torch.int32)]
LAUNCHES += [
    (what, dtype, dtype) for what in ("arithmetic", "choice") for dtype in (*NARROW[:2], torch.int32)
]
LAUNCHES += [(what, torch.int32, torch.int32) for what in ("division", "wrapping", "scan")]
LAUNCHES += [("softmax", torch.float32, torch.float32)]
LAUNCHES += [("dot", dtype, torch.float32) for dtype in (torch.float32, torch.bfloat16)]

with mode as log:
    results = {str(each): launch(*each) for each in LAUNCHES}
    try:
        launch("stray", torch.float32, torch.float32)
        faults = log.faults
    except Exception as error:
        while error.__cause__ and not hasattr(error, "fault"):
            error = error.__cause__
        faults = [error.fault]
torch.save((results, list(faults)), file)
