"""Runs operators. The real host code goes first; what its launches would write is then computed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_harness.inside.gpu import memory, references, stand_ins, thrift
from vllm_harness.inside.gpu.device import DEVICE, LARGE_BYTES, LARGE_INTEGER_BYTES
from vllm_harness.inside.gpu.own_work import OwnWork
from vllm_harness.inside.gpu.patching import replace
from vllm_harness.inside.gpu.tensors import NARROW_FLOATS, blank, on_host, tensors_in
from vllm_harness.inside.handler import Unsupported

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Route = Callable[[Any, Arguments, Keywords], Any]

_CPU = torch.device("cpu")
_KEYS = torch._C.DispatchKey
_WITHOUT_KERNELS = {
    "set_",
    "resize_",
    "record_stream",
    "is_pinned",
    "_pin_memory",
    "_local_scalar_dense",
    "is_set_to",
}
_WITHOUT_KERNELS |= {
    "_unsafe_view",
    "unsafe_split",
    "unsafe_split_with_sizes",
    "_fused_sdp_choice",
    "_assert_async",
}
_ALLOCATING = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "empty_permuted"}
_ZEROING = {"zeros", "zeros_like", "new_zeros"}
_COPYING = {"copy_", "_to_copy", "clone"}
# Their host code reads what a kernel wrote, or calls a library that has no stand-in.
_READING_BACK: tuple[str, ...] = (
    "nonzero",
    "_unique",
    "unique_",
    "masked_select",
    "bincount",
    "equal",
    "allclose",
    "isin",
    "histc",
)
_READING_BACK += ("_fft", "linalg_inv", "_linalg", "linalg_solve", "masked_scatter")
# Without its result the experts' programs all return at once, and an offset that wraps is never seen.
_SORTS_TOKENS, _MANY_ROUTES = "_moe_C::moe_align_block_size", 1 << 17
_FEW_SCALES = 16
_INDEXING = ("index", "index_put_", "index_put", "_index_put_impl_")


class Operators(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that says so is slow, and compiled code is run with Dynamo off anyway

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        route = _ROUTES.get(func) or _ROUTES.setdefault(func, _route_of(func))
        return route(func, args, kwargs or {})


_MODE = Operators()
_ROUTES: dict[Any, Route] = {}


def run_operators() -> None:
    """For the rest of this thread."""
    torch.backends.cudnn.enabled = False  # it holds a runtime of its own; torch has kernels for all it does
    torch.backends.cuda.enable_cudnn_sdp(False)
    # torch prints a tensor with all modes off, where no kernel would give it the values.
    show = torch._tensor_str._tensor_str
    replace(torch._tensor_str, "_tensor_str", lambda tensor, indent: show(on_host(tensor), indent))
    _MODE.__enter__()


def _route_of(func: Any) -> Route:
    if isinstance(func, torch._ops.HigherOrderOperator):
        return _flex_attention if func.name() == "flex_attention" else passing_on_to_body
    name = func.overloadpacket.__name__
    in_python = [
        key
        for key in (_KEYS.CUDA, _KEYS.CompositeExplicitAutograd)
        if f"{func.namespace}/{func.__name__.removesuffix('.default')}/{key.name}" in torch.library._impls
    ]
    if func.namespace != "aten" and in_python:
        return functools.partial(passing_on_inside, in_python[0])
    if func.namespace == "c10d":  # torch's fake group would return with nothing done
        raise Unsupported(f"the collective {name} has no stand-in")
    if func.namespace in ("profiler", "prim") or func.is_view or torch.Tag.inplace_view in func.tags:
        composite = func.namespace == "aten" and name in (
            "to",
            "reshape",
            "contiguous",
            "flatten",
            "reshape_as",
        )
        return (
            functools.partial(passing_on_inside, _KEYS.CompositeImplicitAutograd) if composite else passing_on
        )
    if func.namespace != "aten":  # vLLM's weak reference is a view that its schema does not declare
        return passing_on if name == "weak_ref_tensor" else passing_on_to_extension
    if name in _WITHOUT_KERNELS or name == "pin_memory":
        return passing_on
    if name in _ALLOCATING | _ZEROING:
        return passing_on_allocation
    if func.has_kernel_for_dispatch_key(
        _KEYS.CompositeImplicitAutograd
    ) and not func.has_kernel_for_dispatch_key(_KEYS.CUDA):
        return functools.partial(passing_on_inside, _KEYS.CompositeImplicitAutograd)
    return passing_on_to_host if name.startswith(_READING_BACK) else passing_on_to_torch


def passing_on(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    return func(*args, **kwargs)


def passing_on_inside(key: Any, func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """An operator that is made of others, each of which must come here in turn."""
    if key == _KEYS.CUDA and not any(tensor.is_cuda for tensor in tensors_in(*args, *kwargs.values())):
        return func(*args, **kwargs)
    torch._C._push_on_torch_dispatch_stack(_MODE)
    try:
        return func._op_dk(key, *args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def passing_on_to_body(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """An operator of a traced graph that wraps other operators, or a Triton launch."""
    if (body := func.py_kernels.get(_KEYS.CompositeExplicitAutograd)) is None:
        DEVICE.lacks(f"torch's {func.name()}")
        return func(*args, **kwargs)
    torch._C._push_on_torch_dispatch_stack(_MODE)
    try:
        return body(*args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _flex_attention(_func: Any, args: Arguments, _kwargs: Keywords) -> Any:
    """Its kernel is Inductor's. Without one, torch would score every query against the whole cache."""
    DEVICE.lacks("FlexAttention's generated kernel")
    query, _, value = args[:3]
    rows = query.new_empty(query.shape[:3], dtype=torch.float32)
    return query.new_empty(*query.shape[:3], value.shape[-1]), rows, torch.empty_like(rows)


def passing_on_allocation(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    if (lazy := thrift.lazily_on_the_host(func, args, kwargs)) is not None:
        return lazy
    DEVICE.copies_itself = True
    try:
        result = func(*args, **kwargs)
    finally:
        DEVICE.copies_itself = False
    if result.is_cuda and not isinstance(result, FakeTensor):  # as when a warm-up only compiles
        _clear(result) if "zeros" in func.__name__ else blank(result)
    return result


def passing_on_to_extension(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    with DEVICE.answered_by_reference(references.exists(func.name())):
        result = func(*args, **kwargs)
    while stand_ins.raised:
        raise stand_ins.raised.pop()
    given = tensors_in(*args, *kwargs.values())
    if isinstance(result, list):  # a dispatch mode cannot hand back a list that holds None
        result = [given[0].new_empty(0) if item is None else item for item in result]
    known = {tensor.untyped_storage().data_ptr() for tensor in given}
    made = [
        item for item in tensors_in(result) if item.is_cuda and item.untyped_storage().data_ptr() not in known
    ]
    if made or any(tensor.is_cuda for tensor in given):
        DEVICE.operators.add(name := func.name())
        for tensor in made:
            blank(tensor)
        if DEVICE.values or (name == _SORTS_TOKENS and given[0].numel() >= _MANY_ROUTES):
            named = dict(zip((item.name for item in func._schema.arguments), args, strict=False)) | kwargs
            named = {
                item.name: on_host(named.get(item.name, item.default_value))
                for item in func._schema.arguments
            }
            DEVICE.do(functools.partial(references.compute, name, named, on_host(result)))
    return result


def passing_on_to_torch(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    name = func.overloadpacket.__name__
    if (name in _INDEXING and _selects_by_mask(args)) or (
        name == "repeat_interleave" and not kwargs.get("output_size")
    ):
        return passing_on_to_host(func, args, kwargs)
    given, launches = tensors_in(*args, *kwargs.values()), DEVICE.compiled_launches
    # vLLM keeps what a rehearsal converts for later, such as a rotary table in the model's dtype.
    exact = DEVICE.values or (DEVICE.computes and name in _COPYING)
    wanted = exact or all(map(_has_values, given if name not in (*_INDEXING, "embedding") else given[1:]))
    is_thrifty = (
        wanted
        and not DEVICE.computes
        and DEVICE.capture is None
        and not any(isinstance(item, FakeTensor) for item in given)
    )
    wanted = wanted and not (is_thrifty and thrift.moves_only_zeros(name, given))
    DEVICE.copies_itself = not (wanted and name in _COPYING)
    try:
        result = func(*args, **kwargs)
    finally:
        DEVICE.copies_itself = False
    results, mutates = tensors_in(result), func._schema.is_mutable
    if not any(tensor.is_cuda for tensor in (*given, *results)) or any(
        item.is_meta or isinstance(item, FakeTensor) for item in results
    ):
        return result
    if wanted and name in _COPYING and launches == DEVICE.compiled_launches:
        return result  # the runtime's own copy has done it
    if name == "zero_" and result.is_contiguous():
        DEVICE.do(functools.partial(memory.clear, result.data_ptr(), result.nbytes))
    elif wanted and (exact or all(map(_has_values, results))):
        host_kwargs = {key: _for_host(key, item) for key, item in kwargs.items()}
        DEVICE.do(
            functools.partial(_compute, func, on_host(args), host_kwargs, [] if mutates else on_host(results))
        )
        for tensor in results if is_thrifty else ():
            thrift.release_if_zero(tensor)
    elif not mutates:
        for tensor in results:
            _clear(tensor)
    return result


def passing_on_to_host(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """The result's shape depends on values, so the host has to wait for the GPU."""
    device = next((tensor.device for tensor in tensors_in(*args) if tensor.is_cuda), None)
    if device is None:
        return func(*args, **kwargs)
    if not func.__name__.startswith("_fft"):
        torch.cuda.current_stream().synchronize()  # which a capture forbids
    result = func(*on_host(args), **{key: on_host(item) for key, item in kwargs.items()})
    if func._schema.is_mutable:
        return kwargs.get("out", args[0])

    def uploaded(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        on_host(copy := torch.empty_like(item, device=device)).copy_(item)
        return copy

    return type(result)(map(uploaded, result)) if isinstance(result, tuple | list) else uploaded(result)


def _selects_by_mask(args: Arguments) -> bool:
    """Putting one number where one mask says is a fill, which needs no count."""
    masks = [index for index in tensors_in(args[1]) if index.dtype in (torch.bool, torch.uint8)]
    is_fill = len(args) > 2 and args[2].numel() == 1 and not args[2].is_cuda and len(tensors_in(args[1])) == 1
    return bool(masks) and not is_fill


def _has_values(tensor: torch.Tensor) -> bool:
    """In shapes mode. Weights and activations have none; a few scales in the model's dtype do."""
    if tensor.dtype.is_floating_point:
        if tensor.itemsize == 2 and tensor.dim() <= 1 and tensor.numel() <= _FEW_SCALES:
            return True
        return tensor.dtype not in NARROW_FLOATS and tensor.nbytes <= LARGE_BYTES
    return bool(tensor.nbytes <= (LARGE_INTEGER_BYTES if tensor.itemsize > 1 else LARGE_BYTES))


def _clear(tensor: torch.Tensor) -> None:
    storage = tensor.untyped_storage()
    if storage.nbytes():
        DEVICE.do(functools.partial(memory.clear, storage.data_ptr(), storage.nbytes()))


def _for_host(key: str, item: Any) -> Any:
    if key == "generator" and item is not None and item.device.type == "cuda":
        position = 0 if DEVICE.capture is not None else item.get_offset()
        return torch.Generator().manual_seed(hash((item.initial_seed(), position)) % 2**63)
    return {"device": _CPU, "pin_memory": None}.get(key, on_host(item))


def _compute(func: Any, args: Arguments, kwargs: Keywords, outputs: list[torch.Tensor]) -> None:
    with OwnWork(f"computing torch's {func.__name__}"):
        results = references.passing_on_to_cpu(func, args, kwargs)
        for output, result in zip(outputs, tensors_in(results), strict=False):
            output.copy_(result)
