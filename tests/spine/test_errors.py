"""From an exception in a file of vLLM to a verdict."""

import textwrap

import pytest

from vllm_harness.errors import HarnessError
from vllm_harness.gpu.errors import Unsupported
from vllm_harness.inside import errors
from vllm_harness.inside.network import NetworkRefused
from vllm_harness.inside.statements import expression_at, guards_of


def library_raises(error):
    raise error


@pytest.fixture
def judge(tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "vllm_folder", lambda: str(tmp_path))

    def run(body, size=3, folder="config", **names):
        source = f"def check(size):\n{textwrap.indent(body, '    ')}\n"
        (path := tmp_path / folder / "checks.py").parent.mkdir(exist_ok=True)
        path.write_text(source)
        guards_of.cache_clear()
        expression_at.cache_clear()
        scope = {"library_raises": library_raises, **names}
        exec(compile(source, str(path), "exec"), scope)
        with pytest.raises(BaseException) as caught:
            scope["check"](size)
        return errors.outcome_of(caught.value, "build")

    return run


@pytest.mark.parametrize(
    ("body", "verdict", "statement", "template"),
    [
        ("raise ValueError(f'size {size} is odd')", "refused", "raise", "size {} is odd"),
        ("raise TypeError('size ' + str(size))", "refused", "raise", "size {}"),
        ("assert size == 4, f'bad {size}'", "refused", "assert", "bad {}"),
        ("library_raises(ValueError('3 is too few'))", "refused", "other", "ValueError: {} is too few"),
        ("assert size == 4", "crashed", "assert", "assert size == 4"),
        ("raise NotImplementedError", "crashed", "raise", "NotImplementedError: "),
        ("{}[size]", "crashed", "other", "KeyError: {}"),
        ("int('x')", "crashed", "other", "ValueError: invalid literal for int() with base {}: 'x'"),
        ("library_raises(KeyError('k'))", "crashed", "other", "KeyError: {}"),
        ("raise ValueError(f'{[][size]}')", "crashed", "other", "IndexError: list index out of range"),
    ],
)
def test_a_refusal_is_told_from_a_crash(judge, body, verdict, statement, template):
    outcome = judge(body)
    assert (outcome.verdict, outcome.error.statement, outcome.error.template) == (
        verdict,
        statement,
        template,
    )
    assert outcome.error.where == "vllm/config/checks.py:check"


def test_a_site_is_the_same_whatever_the_values_and_the_line(judge):
    body = "raise ValueError(f'size {size} is odd')"
    first, second = judge(body, 3), judge(f"\n\n{body}", 5)
    assert (first.message, second.message) == ("size 3 is odd", "size 5 is odd")
    assert (first.error.where, first.error.template) == (second.error.where, second.error.template)


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (Unsupported("no such part"), "no such part"),
        (NetworkRefused(), "the case needs the network"),
        (MemoryError(), "the case needs more memory than this machine has"),
    ],
)
def test_a_gap_in_the_simulation_is_no_verdict_even_when_vllm_wraps_it(judge, cause, message):
    outcome = judge("raise ValueError('cannot start') from cause", cause=cause)
    assert (outcome.verdict, outcome.message) == ("unsupported", message)


def test_an_error_in_the_harness_is_not_laid_on_vllm(judge):
    outcome = judge("ours(None)", ours=errors.without_values)
    assert outcome.verdict == "unsupported"
    assert outcome.message.startswith("the harness failed: AttributeError")


def test_a_full_disk_ends_the_run(judge):
    with pytest.raises(HarnessError, match="disk is full"):
        judge("raise RuntimeError('cannot save') from OSError(28, 'No space left on device')")


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("raise ValueError('Duplicate layer name: model.layers.0.self_attn.attn')", "crashed"),
        ("raise RuntimeError('the two tables went out of step')", "crashed"),
        ("assert size == 4, 'no mamba layers in the model'", "crashed"),
        ("raise RuntimeError('Sinks are not supported by this backend')", "refused"),
        ("raise RuntimeError('Pass --enforce-eager')", "refused"),
        ("raise ValueError(f'size {size} is odd')", "refused"),
    ],
)
def test_outside_validation_a_refusal_must_be_meant_for_the_user(judge, body, verdict):
    assert judge(body, folder="v1").verdict == verdict


def test_two_operations_with_one_error_are_told_apart(judge):
    body = "if size == 2:\n    {}['tp']\nreturn dict(a=1)[\n    'b'  # layout is no part of it\n]"
    assert [judge(body, size).error.expression for size in (2, 3)] == ["{}['tp']", "dict(a=1)['b']"]
