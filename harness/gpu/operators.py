"""Runs torch's operators and compiled ones. The real host code goes first; its results are then computed.

Each operator's CUDA kernel is replaced in torch's dispatcher. That lies below autograd, fake tensors and
Dynamo, and holds for every thread. Views, and operators that only call others, are left as they are.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from vllm_harness.gpu import memory, references, thrift
from vllm_harness.gpu.cuda import stand_ins
from vllm_harness.gpu.device import DEVICE, LARGE_BYTES, LARGE_INTEGER_BYTES
from vllm_harness.gpu.dispatcher import has_kernel, hide_from_dynamo, kernel_of, override
from vllm_harness.gpu.errors import passes_on
from vllm_harness.gpu.patching import after_import, replace
from vllm_harness.gpu.references import on_cpu
from vllm_harness.gpu.tensors import NARROW_FLOATS, blank, host_generator, on_host, span_of, tensors_in

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_COMPOSITE = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_WITHOUT_KERNELS = re.compile(
    r"(set|resize|resize_as|_resize_output|as_strided|(un)?squeeze|t|transpose|detach)_|record_stream|is_pinned"
    r"|_pin_memory|_local_scalar_dense|is_set_to|is_same_size|_unsafe_view|unsafe_split\w*|_fused_sdp_choice"
    r"|_?sparse_\w+|_assert_(scalar|tensor_metadata)|sym_\w+|_has_\w+|_nested_\w+"
)
# These allocate, and then call an operator that fills the tensor, or one that takes a generator.
_FACTORIES = re.compile(r"(new_)?(empty|zeros)\w*|rand\w*|normal|bernoulli")
_ALLOCATING = {"empty", "empty_strided"}
_COPYING = {"copy_", "_to_copy", "clone"}
# Their host code reads what a kernel wrote, or calls a library that has no stand-in.
_READING_BACK = (
    *("nonzero", "_unique", "unique_", "masked_select", "bincount", "equal", "allclose", "isin", "histc"),
    *("_fft", "_linalg", "linalg_inv", "linalg_solve", "linalg_qr", "linalg_cholesky", "masked_scatter"),
)
_INDEXING = ("index", "index_put_", "index_put", "_index_put_impl_")
# torch's own namespaces, whose operators only call others.
_NOT_COMPILED = re.compile(r"aten|prims?|profiler|_?c10d\w*|inductor|higher_order")
# Without its result the experts' programs all return at once, and an offset that wraps is never seen.
_SORTS_TOKENS, _MANY_ROUTES = "_moe_C::moe_align_block_size", 1 << 17
_FEW_SCALES = 16
# Host code such as that of `2 ** tensor` wraps a number on the GPU, which torch cannot hand to Python.
_NUMBER_ON_THE_GPU = "tensor.device().is_cpu() || "
_hooked: set[str] = set()


def hook_operators() -> None:
    torch.backends.cudnn.enabled = False  # it holds a runtime of its own; torch has kernels for all it does
    torch.backends.cuda.enable_cudnn_sdp(False)
    hide_from_dynamo(_Operator.__call__, stand_ins.call_from_c)
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and _may_launch(name):
            override(name, "CUDA", _Operator(name))
    look_up = torch._ops._get_packet

    @passes_on
    def look_up_and_hook(name: str, *args: Any) -> Any:
        packet, overloads = look_up(name, *args)
        if packet is not None and not _NOT_COMPILED.fullmatch(name.partition("::")[0]):
            for overload in overloads:
                _hook_if_compiled(f"{name}.{overload}".removesuffix("."))
        return packet, overloads

    replace(
        torch._ops, "_get_packet", look_up_and_hook
    )  # an extension's operator, when Python first names it
    after_import("torch._higher_order_ops.flex_attention", _skip_flex_attention)


def _may_launch(name: str) -> bool:
    bare, _, overload = name.removeprefix("aten::").partition(".")
    if _WITHOUT_KERNELS.fullmatch(bare) or not torch._C._dispatch_has_kernel(name):
        return False
    if not (has_kernel(name, "CUDA") or (has_kernel(name, *_COMPOSITE) and not _FACTORIES.fullmatch(bare))):
        return False
    returns = torch._C._get_schema(f"aten::{bare}", overload).returns
    return not any(item.alias_info and not item.alias_info.is_write for item in returns)  # as a view does


def _hook_if_compiled(name: str) -> None:
    keys = ("CUDA", *_COMPOSITE, "CompositeImplicitAutograd")
    is_python = any(f"{name.replace('::', '/')}/{key}" in torch.library._impls for key in keys)
    if (
        name not in _hooked
        and not is_python
        and torch._C._dispatch_has_kernel(name)
        and has_kernel(name, *keys)
    ):
        _hooked.add(name)
        override(name, "CUDA", _Operator(name))


class _Operator:
    """Stands in the place of one operator's CUDA kernel."""

    def __init__(self, name: str) -> None:
        self._name, self._kernel = name, kernel_of(name, "CUDA")
        self._namespace, _, rest = name.partition("::")
        self._bare, _, self._overload = rest.partition(".")

    @passes_on
    def __call__(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if DEVICE.thread.in_host_code:
            return self._kernel(keys, *self._with_tensors(args), **kwargs)
        return self._route(keys, args, kwargs)

    @functools.cached_property
    def _func(self) -> Any:
        return getattr(getattr(getattr(torch.ops, self._namespace), self._bare), self._overload or "default")

    @functools.cached_property
    def _route(self) -> Callable[[Any, Arguments, Keywords], Any]:
        if self._namespace != "aten" or references.exists(self._name):
            return self._compiled
        if self._bare in _ALLOCATING:
            return self._allocate
        return self._read_back if self._bare.startswith(_READING_BACK) else self._torch

    @functools.cached_property
    def _tensor_places(self) -> list[int]:
        arguments = self._func._schema.arguments
        return [at for at, item in enumerate(arguments) if str(item.type) in ("Tensor", "Optional[Tensor]")]

    @functools.cached_property
    def _is_random(self) -> bool:
        return any(item.name == "generator" and item.kwarg_only for item in self._func._schema.arguments)

    def _with_tensors(self, args: Arguments) -> Arguments:
        """Make a tensor again of each number that torch had wrapped in one, and has unwrapped for Python."""
        for at in self._tensor_places:
            if at < len(args) and isinstance(number := args[at], int | float | complex):
                other = next((item for item in args if isinstance(item, torch.Tensor)), None)
                dtype = None if other is None else torch.result_type(other, number)
                args = (*args[:at], _wrapped(number, dtype), *args[at + 1 :])
        return args

    @passes_on
    def _host_code(self, keys: Any, args: Arguments, kwargs: Keywords, *, skips_copies: bool) -> Any:
        thread = DEVICE.thread
        thread.in_host_code, thread.skips_copies = True, skips_copies
        try:
            return self._kernel(keys, *self._with_tensors(args), **kwargs)
        finally:
            thread.in_host_code = thread.skips_copies = False

    @passes_on
    def _allocate(self, keys: Any, args: Arguments, kwargs: Keywords) -> Any:
        blank(result := self._kernel(keys, *args, **kwargs))
        return result

    def _compiled(self, keys: Any, args: Arguments, kwargs: Keywords) -> Any:
        name, launches = self._name, DEVICE.thread.launches
        result = self._host_code(keys, args, kwargs, skips_copies=False)
        given = tensors_in(*args, *kwargs.values())
        if isinstance(result, list) and any(item is None for item in result):  # torch takes no None back
            result = [given[0].new_empty(0) if item is None else item for item in result]
        if launches == DEVICE.thread.launches and not references.exists(name):
            return result  # its host code has done all that there is to do
        DEVICE.log.add_operator(name)
        known = {tensor.untyped_storage().data_ptr() for tensor in given}
        for tensor in tensors_in(result):
            if tensor.is_cuda and tensor.untyped_storage().data_ptr() not in known:
                blank(tensor)
        if DEVICE.values or (name == _SORTS_TOKENS and given[0].numel() >= _MANY_ROUTES):
            parameters = self._func._schema.arguments
            named = dict(zip((item.name for item in parameters), args, strict=False)) | kwargs
            named = {item.name: on_host(named.get(item.name, item.default_value)) for item in parameters}
            DEVICE.do(functools.partial(references.compute, name, named, on_host(result)))
        return result

    @passes_on
    def _torch(self, keys: Any, args: Arguments, kwargs: Keywords) -> Any:
        name = self._bare
        if (name in _INDEXING and _selects_by_mask(args)) or (
            name == "repeat_interleave" and not kwargs.get("output_size")
        ):
            return self._read_back(keys, args, kwargs)
        given, launches = tensors_in(*args, *kwargs.values()), DEVICE.thread.launches
        has_values = DEVICE.mode == "values"
        # vLLM keeps what a rehearsal converts for later, such as a rotary table in the model's dtype.
        exact = DEVICE.values or (has_values and name in _COPYING)
        wanted = exact or all(map(_is_small, given if name not in (*_INDEXING, "embedding") else given[1:]))
        is_thrifty = wanted and not has_values and not DEVICE.captures
        wanted = wanted and not (is_thrifty and thrift.moves_only_zeros(name, given))
        wanted = wanted and (exact or not name.startswith("_assert"))
        if name == "copy_" and not wanted and _is_pageable_upload(given):
            # The host code would first gather and convert the source, which may be a checkpoint's weight.
            args = (args[0], torch.empty(given[1].shape, dtype=args[0].dtype, device="cpu"), *args[2:])
        try:
            result = self._host_code(keys, args, kwargs, skips_copies=not (wanted and name in _COPYING))
        except RuntimeError as error:
            if _NUMBER_ON_THE_GPU not in str(error):
                raise
            result = self._without_host_code(args, kwargs, given[0].device)
        results, mutates = tensors_in(result), self._mutates
        if any(item.is_meta for item in results):
            return result
        if wanted and name in _COPYING and launches == DEVICE.thread.launches:
            return result  # the runtime's own copy has done it
        if name == "zero_" and span_of(result) == result.nbytes:
            DEVICE.do(functools.partial(memory.clear, result.data_ptr(), result.nbytes))
        elif wanted and (exact or all(map(_is_small, results))):
            outputs = [] if mutates else on_host(results)
            DEVICE.do(functools.partial(on_cpu.compute, self._func, *self._for_cpu(args, kwargs), outputs))
            for tensor in results if is_thrifty else ():
                thrift.release_if_zero(tensor)
        elif not mutates:
            for tensor in results:
                storage = tensor.untyped_storage()
                DEVICE.do(functools.partial(memory.clear, storage.data_ptr(), storage.nbytes()))
        return result

    def _without_host_code(self, args: Arguments, kwargs: Keywords, device: torch.device) -> Any:
        if self._mutates:
            return kwargs.get("out", args[0])
        outlines = (item.to("meta") if torch.is_tensor(item) else item for item in args)
        return torch.empty_like(self._func(*outlines, **kwargs), device=device)

    @functools.cached_property
    def _mutates(self) -> bool:
        return bool(self._func._schema.is_mutable)

    def _for_cpu(self, args: Arguments, kwargs: Keywords) -> tuple[list[Any], Keywords]:
        if not torch._C._should_allow_numbers_as_tensors(self._bare):
            args = self._with_tensors(args)
        named = {key: _OF_THE_CPU.get(key, on_host(item)) for key, item in kwargs.items()}
        if self._is_random:
            named["generator"] = host_generator(kwargs.get("generator"))
        return on_host(args), named

    @passes_on
    def _read_back(self, _keys: Any, args: Arguments, kwargs: Keywords) -> Any:
        """The result's shape depends on values, so the host has to wait for the GPU."""
        device = next(tensor.device for tensor in tensors_in(*args, *kwargs.values()) if tensor.is_cuda)
        if not self._bare.startswith("_fft"):
            torch.cuda.current_stream().synchronize()  # which a capture forbids
        on_cpu_args, on_cpu_kwargs = self._for_cpu(args, kwargs)
        result = self._func(*on_cpu_args, **on_cpu_kwargs)
        if self._mutates:
            return kwargs.get("out", args[0])

        def uploaded(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            on_host(copy := torch.empty_like(item, device=device)).copy_(item)
            return copy

        return type(result)(map(uploaded, result)) if isinstance(result, tuple | list) else uploaded(result)


_OF_THE_CPU = {"device": torch.device("cpu"), "pin_memory": None}


@functools.lru_cache(typed=True)
def _wrapped(number: complex, dtype: torch.dtype | None) -> torch.Tensor:
    with torch.inference_mode(False):
        tensor = torch.tensor(
            number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu"
        )
        return tensor.to(dtype or tensor.dtype)


def _is_pageable_upload(given: list[torch.Tensor]) -> bool:
    return len(given) == 2 and given[0].is_cuda and given[1].is_cpu and not given[1].is_pinned()


def _selects_by_mask(args: Arguments) -> bool:
    """Putting one number where one mask says is a fill, which needs no count."""
    indices = tensors_in(args[1])
    if not any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        return False
    is_one_number = len(args) > 2 and not (
        torch.is_tensor(args[2]) and (args[2].numel() > 1 or args[2].is_cuda)
    )
    return not (is_one_number and len(indices) == 1)


def _is_small(tensor: torch.Tensor) -> bool:
    """Whether shapes mode computes it. Weights and activations are not; a few scales in any dtype are."""
    if tensor.dtype.is_floating_point:
        if tensor.itemsize == 2 and tensor.dim() <= 1 and tensor.numel() <= _FEW_SCALES:
            return True
        return tensor.dtype not in NARROW_FLOATS and tensor.nbytes <= LARGE_BYTES
    return bool(tensor.nbytes <= (LARGE_INTEGER_BYTES if tensor.itemsize > 1 else LARGE_BYTES))


def _skip_flex_attention(module: Any) -> None:
    """Its kernel is Inductor's. Without one, torch would score every query against the whole cache."""

    def skip(query: Any, _key: Any, value: Any, *_: Any, **__: Any) -> Any:
        DEVICE.lacks("FlexAttention's generated kernel")
        rows = query.new_empty(query.shape[:3], dtype=torch.float32)
        return query.new_empty(*query.shape[:3], value.shape[-1]), rows, torch.empty_like(rows)

    module.flex_attention.py_impl(torch._C.DispatchKey.CUDA)(skip)
