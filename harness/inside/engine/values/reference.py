"""The model in transformers, with no cache and no batch: once in float32, and once as coarsely as vLLM."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_harness.gpu.errors import Unsupported, passes_on
from vllm_harness.gpu.own_work import OwnWork
from vllm_harness.inside.engine.values.layers import Outputs, watch_outputs
from vllm_harness.inside.engine.values.precision import Precision, Rounding
from vllm_harness.inside.engine.values.quantizing import Quantizer
from vllm_harness.inside.engine.values.seeding import seed_model, spread_logits
from vllm_harness.strategies.engine.profiles import Config

_MOST_WEIGHTS = 150_000_000


class NoReference(Exception):
    """Its text says why."""


@dataclass(frozen=True)
class Expected:
    rows: Tensor  # for each position
    error: Tensor  # the widest in each row, of the coarse model
    tied: Tensor
    outputs: tuple[Outputs, Outputs]  # of the layers of the exact model, and of the coarse one


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """Whatever transformers cannot do says nothing of vLLM."""
    try:
        with OwnWork("running the model in transformers"), torch.no_grad():
            yield
    except NoReference:
        raise
    except Exception as error:
        raise NoReference(
            f"transformers fails on the model: {type(error).__name__}: {error!s:.200}"
        ) from error


class Reference:
    def __init__(self, config: Config, checkpoint: Path | None = None, *, spread: int = 1) -> None:
        """Without a `checkpoint`, its weights are seeded. `spread` multiplies its logits."""
        quantization = config.get("quantization_config")
        if quantization and checkpoint:
            raise NoReference("we cannot read a quantized checkpoint")
        self._quantizer = Quantizer.of(quantization) if quantization else None
        if quantization and not self._quantizer:
            raise NoReference("we cannot write a checkpoint with its quantization")
        with on_the_host():
            self._exact = _build(
                {key: value for key, value in config.items() if key != "quantization_config"}, checkpoint
            )
            spread_logits(self._exact, spread)
            if self._quantizer:
                self._quantizer.round_weights(self._exact)
        self._coarse: Any = None

    def write_checkpoint(self, folder: Path) -> Path:
        """In the format in which such models are published, which transformers knows."""
        shutil.rmtree(folder, ignore_errors=True)
        with on_the_host():
            _keep_prefixes_of_towers(self._exact)
            self._exact.save_pretrained(folder)
            if self._quantizer:
                self._quantizer.quantize_file(folder / "model.safetensors")
        return folder

    def weights(self) -> dict[str, Tensor]:
        """Return them by transformers' own names."""
        return dict(self._exact.state_dict())

    def logits(self, text: Sequence[int]) -> Tensor:
        """Return the exact model's. Row n is for the token that follows `text[n]`."""
        with on_the_host():
            return self._exact(input_ids=torch.tensor([text]), use_cache=False).logits[0]

    def widest_error(self, texts: Sequence[Sequence[int]], precision: Precision) -> float:
        """Return how far rounding moves any logit of these texts, which have one length."""
        with on_the_host():
            exact, coarse = (
                model(input_ids=torch.tensor(texts), use_cache=False).logits
                for model in (self._exact, precision.coarsened(self._exact))
            )
            return float((exact - coarse).abs().max())

    def expect(
        self, text: list[int], precision: Precision, head: Callable[[Any, Tensor], Tensor], adapter: str = ""
    ) -> Expected:
        """`head` runs a model on tokens, and gives a row for each."""
        with on_the_host():
            self._coarse = self._coarse or precision.coarsened(self._exact)
            rounding, rows, outputs = Rounding(len(text), precision), [], ({}, {})  # type: ignore[var-annotated]
            for model, seen in zip((self._exact, self._coarse), outputs, strict=True):
                with contextlib.ExitStack() as hooks, rounding.running(coarsely=model is self._coarse):
                    for handle in (*_adapt(model, adapter), *watch_outputs(model, seen)):
                        hooks.enter_context(handle)
                    rows.append(head(model, torch.tensor([text])).float())
            error = (
                (rows[0] - rows[1]).nan_to_num(nan=torch.inf).masked_fill(rows[0].isneginf(), 0).abs().amax(1)
            )
            if not error.isfinite().all():
                raise NoReference("transformers' own result is not finite at this precision")
            return Expected(rows[0], error, rounding.tied, outputs)


def _settings_and_class(config: Config) -> tuple[Any, Any]:
    """transformers' own, though vLLM registers some config classes over them. It may have no such model."""
    import transformers

    # JSON has no infinity, so transformers writes it as an object.
    config = json.loads(
        json.dumps(config), object_hook=lambda item: float(item["__float__"]) if "__float__" in item else item
    )
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    kind = getattr(transformers, config["architectures"][0], None)
    if kind and type(settings).__module__.startswith("vllm."):
        settings = kind.config_class.from_dict(config)
    return settings, kind


def _build(config: Config, checkpoint: Path | None) -> Any:
    """Return transformers' model in float32, with the checkpoint's weights or else with seeded ones."""
    import transformers

    settings, kind = _settings_and_class(config)
    if config.get("prefix_lm"):
        raise NoReference(
            "it attends both ways over the prompt, and transformers is not told where that ends"
        )
    make = kind._from_config if kind else transformers.AutoModelForCausalLM.from_config
    options = {"dtype": torch.float32, "attn_implementation": "eager"}  # the others leave out soft caps
    with torch.device("meta"):
        outline = make(copy.deepcopy(settings), **options)
    if any(map(_norms_across_groups, outline.modules())):
        raise NoReference(
            "this transformers norms a Mamba layer across its groups, unlike the published models"
        )
    if sum(weight.numel() for weight in outline.parameters()) > _MOST_WEIGHTS:
        raise Unsupported(f"the run stage takes models of up to {_MOST_WEIGHTS:,} weights")
    if checkpoint:
        return (
            type(outline).from_pretrained(checkpoint, config=settings, use_safetensors=True, **options).eval()
        )
    torch.manual_seed(0)
    with _matrices_left_blank():
        model = make(settings, **options).eval()
    with contextlib.suppress(AttributeError, ValueError):
        model.set_experts_implementation("eager")
    seed_model(model)
    return model


def _keep_prefixes_of_towers(model: Any) -> None:
    """Published checkpoints have `vision_model.` and the like. transformers writes it only if it read it."""
    with contextlib.suppress(ImportError):  # versions that lack these keep the prefix in the model
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange

        changes = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [
            change for change in changes if not isinstance(change, PrefixChange) or change.scope_prefix
        ] or None


def _norms_across_groups(module: Any) -> bool:
    norm = getattr(module, "norm", None)
    is_grouped = hasattr(norm, "group_size") or hasattr(norm, "n_groups")
    return getattr(module, "n_groups", 1) > 1 and norm is not None and not is_grouped


class _matrices_left_blank(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Drawing the numbers that seeding would replace takes most of the time of building a model."""

    @passes_on
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()][:1]
        if func.__name__.endswith(("normal_", "uniform_")) and given[0].dim() > 1:
            return given[0].zero_()
        return func(*args, **kwargs or {})


def _adapt(model: Any, folder: str) -> Iterator[Any]:
    """Hooks that add a LoRA adapter whose alpha is its rank."""
    from safetensors.torch import load_file

    weights = load_file(Path(folder, "adapter_model.safetensors")) if folder else {}
    for key in (key for key in weights if re.search(r"\.lora_(A\.weight|embedding_A)$", key)):
        name, _, part = key.removeprefix("base_model.model.").rpartition(".lora_")
        change = (weights[key.removesuffix(part) + part.replace("A", "B")].float() @ weights[key].float()).T
        yield _layer_named(model, name).register_forward_hook(functools.partial(_with_change, change))


def _layer_named(model: Any, name: str) -> Any:
    """vLLM and transformers nest a wrapped model differently, so `model` in a name counts for nothing."""

    def words(path: str) -> list[str]:
        return [word for word in path.split(".") if word != "model"]

    for own, layer in model.named_modules():
        if words(own) in (words(name), words(name)[-1:]):
            return layer
    raise NoReference(f"transformers has no layer {name} for the adapter")


def _with_change(change: Tensor, _module: Any, given: tuple[Tensor, ...], result: Tensor) -> Tensor:
    added = given[0].float() @ change if given[0].is_floating_point() else change[given[0]]
    return result + added.to(result.dtype)
