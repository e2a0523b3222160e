"""The rule that picks fixes from the difference between two releases. It reads their source and runs nothing.

A release has no commit messages, so a fix is told by its shape. It is a function of both releases that:

1. lies in one of AREAS, and neither its file nor its new lines name hardware other than NVIDIA's;
2. keeps its signature and decorators, and differs in 1 to 8 statements, beyond asserts, messages and logs;
3. gains a condition, a guard or a bound, or changes a comparison or some arithmetic;
4. gains a comment or a `raise`, as a fix that has to explain itself does;
5. is no part of a feature: the old release has every name that it gains, the old file every attribute of
   `self` that it reads, and it sets no new attribute;
6. can be undone alone: the new release has every name that it loses, what the differing statements call has
   the same parameters in both, the attributes that they read are set alike, and it returns as many values.

The areas take turns, and within each the order is that of a hash of the function's name. Of several old
releases that admit a function, the last gives its text.
"""

import ast
import builtins
import collections
import difflib
import hashlib
import itertools
import re
import symtable
from dataclasses import dataclass

from vllm_harness.inside.places import FUNCTIONS, Outline

AREAS = {  # a file belongs to the first that matches
    "speculation": r"spec_decode|rejection_sampler|config/speculative"
    r"|models/.*(eagle|mtp|dflash|dspark|medusa)",
    "config": r"^vllm/(config/|engine/arg_utils|platforms/(cuda|interface))",
    "scheduler": r"^vllm/v1/(core/|kv_cache_interface|request)",
    "backends": r"^vllm/(v1/attention/|model_executor/layers/attention/)",
    "models": r"^vllm/(model_executor/)?models/",
}
OTHER_HARDWARE = r"rocm|aiter|(?<![a-z])(amd|xpu|tpu)|is_cpu|(?<![a-z])cpu(/|_attn|\.py)"
MOST_STATEMENTS = 8
_NAME = re.compile(r"[A-Za-z_]\w*")
_BOUNDS = {"min", "max", "clamp", "clamp_", "minimum", "maximum", "cdiv", "round_up", "where"}
_LOGIC = (ast.If, ast.IfExp, ast.Raise, ast.Compare, ast.BoolOp, ast.BinOp)


@dataclass(frozen=True)
class Fix:
    area: str
    file: str
    function: str
    fixed: str  # the function's text in the new release
    undone: str  # and in the old

    @property
    def name(self):
        return f"{self.file}:{self.function}"

    def patch(self):
        return "".join(difflib.unified_diff(self.undone.splitlines(True), self.fixed.splitlines(True), n=2))


def without(fixes, package):
    """The text of each file in which one of them is undone."""
    texts = {fix.file: (package.parent / fix.file).read_text() for fix in fixes}
    for fix in fixes:
        assert texts[fix.file].count(fix.fixed) == 1, fix.name
        texts[fix.file] = texts[fix.file].replace(fix.fixed, fix.undone)
    return texts


class Release:
    def __init__(self, package):
        paths = package.rglob("*.py")
        self.texts = {
            str(path.relative_to(package.parent)): path.read_text(errors="replace") for path in paths
        }
        self.names = {name for text in self.texts.values() for name in _NAME.findall(text)}
        self.parameters = collections.defaultdict(set)
        for text in self.texts.values():
            for name, listed in re.findall(r"(?s)\bdef (\w+)\((.*?)\)(?: ->[^:]*)?:", text):
                self.parameters[name].add(tuple(re.findall(r"(?:^|,)\s*\**(\w+)\s*(?=[:=,]|$)", listed)))


def pick(old_packages, new_package, used=()):
    """Every fix that the rule admits, in the order in which they are to be taken, but for those `used`."""
    new, by_name = Release(new_package), {}
    for old in map(Release, old_packages):
        for file in sorted(old.texts.keys() & new.texts.keys()):
            area = next((name for name, pattern in AREAS.items() if re.search(pattern, file)), None)
            if area and not re.search(OTHER_HARDWARE, file) and old.texts[file] != new.texts[file]:
                by_name |= {fix.name: fix for fix in _fixes_in(area, file, old, new)}
    names = sorted(by_name.keys() - set(used), key=lambda name: hashlib.sha256(name.encode()).digest())
    queues = ([by_name[name] for name in names if by_name[name].area == area] for area in AREAS)
    return [fix for turn in itertools.zip_longest(*queues) for fix in turn if fix]


def _fixes_in(area, file, old, new):
    before, after = _functions(file, old.texts[file]), _functions(file, new.texts[file])
    old_lines, new_lines = old.texts[file].splitlines(True), new.texts[file].splitlines(True)
    for name in sorted(before.keys() & after.keys()):
        was, now = before[name], after[name]
        was_text, now_text = (
            old_lines[was.lineno - 1 : was.end_lineno],
            new_lines[now.lineno - 1 : now.end_lineno],
        )
        if was_text == now_text or _interface(was) != _interface(now):
            continue
        lost, gained = _differing(was, now)
        undone = "".join([*new_lines[: now.lineno - 1], *was_text, *new_lines[now.end_lineno :]])
        if (
            1 <= max(len(lost), len(gained)) <= MOST_STATEMENTS
            and _has_the_shape_of_a_fix(lost, gained, _comments(now_text) - _comments(was_text))
            and _names(now) - _names(was) - _locals(now) <= old.names
            and not re.search(OTHER_HARDWARE, "".join(set(now_text) - set(was_text)), re.IGNORECASE)
            and all(
                f"self.{item}" in old.texts[file] or f"def {item}" in old.texts[file]
                for item in _of_self([now]) - _of_self([was])
            )
            and all(
                _settings(item, old.texts[file]) == _settings(item, new.texts[file])
                for item in _of_self(lost)
            )
            and _attributes_set(now) == _attributes_set(was)
            and _names(was) - _names(now) - _locals(was) <= new.names
            and _unbound(undone) <= _unbound(new.texts[file])
            and all(old.parameters[callee] == new.parameters[callee] for callee in _callees(lost))
        ):
            yield Fix(area, file, name, "".join(now_text), "".join(was_text))


def _functions(file, text):
    """Those with a name of their own, outside any other function."""
    heads = [item for item in Outline(file, text.encode()).statements if isinstance(item.node, FUNCTIONS)]
    counts = collections.Counter(item.scope for item in heads)
    outermost = (
        item for item in heads if not any(isinstance(outer.node, FUNCTIONS) for outer in item.around)
    )
    return {item.scope: item.node for item in outermost if counts[item.scope] == 1}


def _interface(function):
    returned = (node.value for node in ast.walk(function) if isinstance(node, ast.Return))
    sizes = {len(value.elts) for value in returned if isinstance(value, ast.Tuple)}
    parameters = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]
    return function.col_offset, parameters, list(map(ast.dump, function.decorator_list)), sizes


def _differing(was, now):
    """The heads of the statements that only the old function has, and those that only the new one has."""
    sides = [list(_heads(function.body)) for function in (was, now)]
    counts = [collections.Counter(map(ast.dump, side)) for side in sides]
    surplus = counts[0] - counts[1], counts[1] - counts[0]
    return [
        [head for head in side if ast.dump(head) in own] for side, own in zip(sides, surplus, strict=True)
    ]


def _heads(block):
    for node in block:
        match node:
            case ast.Expr(value=ast.Constant()) | ast.Import() | ast.ImportFrom() | ast.Assert():
                pass
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id="logger")))):
                pass
            case ast.Raise():
                yield ast.Raise()
            case ast.AnnAssign():
                yield from [ast.Assign([node.target], node.value)] if node.value else []
            case _:
                blocks = {name: getattr(node, name) for name in node._fields if name in _BLOCKS}
                yield type(node)(
                    **{name: [] if name in blocks else value for name, value in ast.iter_fields(node)}
                )
                for inner in blocks.values():
                    yield from _heads(inner)


_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


def _has_the_shape_of_a_fix(lost, gained, new_comments):
    def logic(heads):
        nodes = [node for head in heads for node in ast.walk(head)]
        bounds = (node for node in nodes if isinstance(node, ast.Call) and _callee(node) in _BOUNDS)
        return collections.Counter(
            map(ast.dump, [*bounds, *(node for node in nodes if isinstance(node, _LOGIC))])
        )

    guards = [sum(isinstance(head, ast.Raise) for head in heads) for heads in (lost, gained)]
    return bool(logic(gained) - logic(lost)) and bool(new_comments or guards[1] > guards[0])


def _comments(lines):
    return {line.strip() for line in lines if line.lstrip().startswith("#")}


def _names(function):
    nodes = list(ast.walk(function))
    return {name for node in nodes for field in ("id", "attr", "arg") if (name := getattr(node, field, None))}


def _locals(function):
    return {
        node.id
        for node in ast.walk(function)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }


def _attributes_set(function):
    stores = (
        node
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    )
    return {node.attr for node in stores if getattr(node.value, "id", "") == "self"}


def _of_self(nodes):
    attributes = (item for node in nodes for item in ast.walk(node) if isinstance(item, ast.Attribute))
    return {item.attr for item in attributes if getattr(item.value, "id", "") == "self"}


def _settings(attribute, text):
    return set(re.findall(rf"(?m)^\s*self\.{attribute}(?::.*?)? = (.*)", text))


def _unbound(text):
    """The global names that a file reads and does not bind."""
    module = symtable.symtable(text, "file", "exec")
    tables, read = [module], set()
    for table in tables:
        tables += table.get_children()
        read |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    bound = {item.get_name() for item in module.get_symbols() if item.is_assigned() or item.is_imported()}
    return read - bound - set(dir(builtins))


def _callee(call):
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _callees(heads):
    return {_callee(node) for head in heads for node in ast.walk(head) if isinstance(node, ast.Call)}
