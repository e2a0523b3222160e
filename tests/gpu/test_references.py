"""References see their arguments as the kernels do. They are called here on the host, with no vLLM."""

import pytest
import torch

from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.log import Log
from vllm_harness.gpu.references import compute
from vllm_harness.gpu.references.comparing import disagreement
from vllm_harness.gpu.references.packed_weights import packed, unpacked

ONE = torch.ones(1)


@pytest.fixture(autouse=True)
def log(monkeypatch):
    monkeypatch.setattr(DEVICE, "release", "0.36.0")
    monkeypatch.setattr(DEVICE, "log", log := Log())
    return log


def activated(rows):
    compute("_C::relu_squared", {"out": (out := torch.zeros(rows.shape)), "input": rows}, None)
    return out.tolist()


def test_a_kernel_that_assumes_dense_rows_misreads_others(log):
    assert activated(torch.arange(6.0).view(2, 3)[:, :2]) == [[0, 1], [4, 9]]
    assert log.unsupported == set()


@pytest.mark.parametrize("release", ["0.37.0", "0.36.1.dev4+g1234", "0.1.dev1"])
def test_a_later_release_may_have_mended_that(log, monkeypatch, release):
    monkeypatch.setattr(DEVICE, "release", release)
    assert (activated(torch.ones(2, 2)), log.unsupported) == ([[1, 1], [1, 1]], set())
    activated(torch.ones(2, 3)[:, :2])
    assert ["strides of input that its kernel ignores in 0.36.0" in what for what in log.unsupported] == [
        True
    ]


@pytest.mark.parametrize(
    ("change", "what"),
    [({"result": torch.ones(2, 8)[:, :4]}, "a strided result"), ({"brand_new": 3}, "brand_new")],
)
def test_an_undeclared_layout_or_argument_is_unsupported(log, change, what):
    usual = {"result": torch.ones(2, 4), "input": torch.ones(2, 4), "weight": None, "epsilon": 0.1}
    compute("_C::rms_norm", usual | change, None)
    assert log.unsupported == {f"_C::rms_norm with {what}"}


def write(slots, rows=2):
    key, cache = torch.ones(rows, 1, 4), torch.zeros(2, 4, 1, 4)
    given = {
        "key": key,
        "value": key,
        "key_cache": cache,
        "value_cache": cache,
        "slot_mapping": torch.tensor(slots),
    }
    compute(
        "_C_cache_ops::reshape_and_cache_flash",
        given | {"kv_cache_dtype": "auto", "k_scale": ONE, "v_scale": ONE},
        None,
    )


def rotate(position):
    given = {"positions": torch.tensor([position]), "query": torch.ones(1, 4), "key": None, "head_size": 4}
    compute("_C::rotary_embedding", given | {"cos_sin_cache": torch.ones(8, 4), "is_neox": True}, None)


def attend(*, pages=(1, 0), queries=1, **changes):
    """Key n has the value n, and all keys score alike."""
    out, values = torch.full((queries, 1, 1), -1.0), torch.arange(512.0).view(2, 256, 1, 1).flip(0)
    given = {
        "q": torch.zeros_like(out),
        "k": values,
        "v": values,
        "out": out,
        "block_table": torch.tensor([pages]),
    }
    given |= {
        "cu_seqlens_q": torch.tensor([0, queries]),
        "cu_seqlens_k": torch.tensor([0, 0]),
        "alibi_slopes": None,
    }
    given |= {
        "seqused_k": torch.tensor([301]),
        "max_seqlen_q": queries,
        "max_seqlen_k": 301,
        "is_causal": True,
    }
    given |= {"softmax_scale": 1.0, "window_size_left": 10, "window_size_right": 0, "softcap": 0.0}
    compute("_vllm_fa2_C::varlen_fwd", given | changes, [out, torch.zeros(1, queries)])
    return round(out[-1].item())


@pytest.mark.parametrize(
    ("job", "argument"),
    [
        (lambda: write([7, -1, -1]), None),
        (lambda: write([8, 0]), "`key_cache`"),
        (lambda: write([0, 1, 2]), "`key`"),
        (lambda: rotate(7), None),
        (lambda: rotate(8), "`cos_sin_cache`"),
        (lambda: attend(pages=(99, 0)), None),  # a page before the window is not read
        (lambda: attend(pages=(1, 99)), "`k`"),
        (lambda: attend(pages=(1,)), "`block_table`"),
    ],
)
def test_an_index_outside_its_tensor_is_a_fault(log, job, argument):
    job()
    assert ([fault["argument"] for fault in log.faults], log.unsupported) == (
        [argument] * bool(argument),
        set(),
    )


def test_flash_attention_trusts_the_longest_lengths():
    assert (attend(), attend(max_seqlen_k=10)) == (295, 150)
    assert (attend(queries=200), attend(queries=200, max_seqlen_q=100)) == (295, -1)


def test_a_merge_keeps_a_nan_whose_weight_is_zero():
    out, lse = torch.zeros(2, 1, 1), torch.full((1, 2), -torch.inf)
    given = {"output": out, "output_lse": None, "prefix_output": out + torch.nan, "prefix_lse": lse}
    given |= {"suffix_output": out + 1, "suffix_lse": torch.zeros(1, 2), "prefill_tokens_with_context": 1}
    compute("_C::merge_attn_states", given, None)
    assert (bool(out[0].isnan()), out[1].item()) == (True, 1)


def test_a_gather_stops_at_num_tokens():
    given = {
        "src_cache": torch.ones(1, 4, 1),
        "dst": (out := torch.zeros(4, 1)),
        "block_table": torch.tensor([[0]]),
    }
    given |= {"cu_seq_lens": torch.tensor([0, 4]), "seq_starts": None, "num_tokens": 3}
    compute("_C_cache_ops::gather_and_maybe_dequant_cache", given, None)
    assert out.flatten().tolist() == [1, 1, 1, 0]


def test_the_lowest_expert_wins_a_tie():
    ids = torch.zeros(1, 2, dtype=torch.int32)
    given = {"topk_weights": torch.zeros(1, 2), "topk_indices": ids, "token_expert_indices": ids.clone()}
    compute("_moe_C::topk_softmax", given | {"gating_output": torch.zeros(1, 64), "renormalize": True}, None)
    assert ids.tolist() == [[0, 1]]


def test_an_id_past_the_last_expert_is_skipped(log):
    given = {
        "topk_ids": torch.tensor([[1, 5]]),
        "num_experts": 2,
        "block_size": 2,
        "maybe_expert_map": torch.arange(2),
    }
    outputs = {
        "sorted_token_ids": torch.zeros(4),
        "experts_ids": torch.zeros(2),
        "num_tokens_post_pad": torch.zeros(1),
    }
    compute("_moe_C::moe_align_block_size", given | outputs, None)
    assert ([item.tolist() for item in outputs.values()], log.unsupported) == (
        [[0, 2, 2, 2], [1, -1], [2]],
        set(),
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_words_unpack_to_what_was_packed(bits):
    values = torch.randint(1 << bits, (3, 16), dtype=torch.int32)
    assert torch.equal(unpacked(packed(values, bits), bits), values)


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        ([torch.tensor([1.0, 4.001]), torch.tensor([3])], ""),
        ([torch.tensor([1.2, 4.0]), torch.tensor([3])], "off by 0.2"),
        ([torch.tensor([torch.nan, 4.0]), torch.tensor([3])], "off by nan"),
        ([torch.tensor([1.0, 4.0]), torch.tensor([2])], "100% of tensor 1"),
        ([torch.tensor([1.0, 4.0])], "other shapes"),
    ],
)
def test_two_runs_of_a_sample_are_compared(ours, words):
    said = disagreement([torch.tensor([1.0, 4.0]), torch.tensor([3])], ours)
    assert (words in said, bool(said)) == (True, bool(words))
