"""An engine or run case as the files and the `vllm serve` command that a user would have."""

from __future__ import annotations

import json
import re
import shlex
from dataclasses import dataclass

from vllm_harness.strategies.command_line import Options, nested, to_words
from vllm_harness.strategies.engine.carried import CARRIED_FOLDER, Files, is_text
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.outlines import OUTLINE
from vllm_harness.strategies.engine.profiles import PROFILES, UNCOMPILED_ARCHITECTURE, Config
from vllm_harness.strategies.models.parts import missing_parts, needs_tokenizer, tokenizer_files
from vllm_harness.strategies.models.sizes import has_towers
from vllm_harness.strategies.plain import Json, Table


@dataclass(frozen=True)
class Invocation:
    files: Table  # by relative path: text, or else data for a JSON file
    model: str
    options: Options  # one entry a flag
    arguments: tuple[str, ...]
    env: dict[str, str]

    def words(self) -> list[str]:
        """What follows `vllm serve`."""
        return [self.model, *to_words(self.options), *self.arguments]


def invocation(case: EngineCase) -> Invocation:
    model, draft = _folder("target", case.model), _folder("draft", case.draft)
    files = _model_files(model, case.target_json) | (
        _model_files(draft, case.draft_json) if case.draft else {}
    )
    if needs_tokenizer(case):
        files |= {f"{model}/{name}": content for name, content in tokenizer_files(case.target_json).items()}
    files |= {path: text for path, text in _carried(case, model, draft).items() if is_text(text)}
    stand_ins: Options = {"load-format": "dummy"}
    stand_ins |= (
        {}
        if needs_tokenizer(case) or case.model_files or has_towers(case.target_json)
        else {"skip-tokenizer-init": True}
    )
    options, arguments = nested(stand_ins | case.all_options(draft)), case.arguments
    if case.via == "yaml" or case.yaml:
        files["serve.yaml"] = case.yaml or options  # JSON is YAML too
        options, arguments = options if case.yaml else {}, (*arguments, "--config", "serve.yaml")
    return Invocation(
        files, model, options, arguments, case.env | ({"PYTHONOPTIMIZE": "1"} if case.optimized else {})
    )


def what_it_lacks(case: EngineCase) -> list[str]:
    """The parts of a case that no command line can give."""
    carried = _carried(case, _folder("target", case.model), _folder("draft", case.draft))
    large = [path for path, text in carried.items() if not is_text(text)]
    lacking = {
        "a model class without @support_torch_compile, registered under the name in its config.json": (
            UNCOMPILED_ARCHITECTURE in case.target_json.get("architectures", ())
        ),
        "an out-of-tree platform plugin": case.platform != "cuda",
        "a direct call of the graph manager's capture": not case.graph_fallback,
        f"these plugins: {', '.join(case.plugins)}": bool(case.plugins),
        f"these files: {', '.join(large).replace(OUTLINE, '')}": bool(large),
        "the model's tokenizer and processor files": (
            case.model not in PROFILES and "processor" in missing_parts(case)
        ),
    }
    return [part for part, needed in lacking.items() if needed]


def serve_script(case: EngineCase) -> str:
    """A shell script. Whatever the case holds stays data in it."""
    call = invocation(case)
    folders = sorted({path.rpartition("/")[0] for path in call.files} - {""})
    lines = [shlex.join(["mkdir", "-p", *folders]), *(_write(*item) for item in call.files.items())]
    variables = ["env", "--", *(f"{name}={value}" for name, value in call.env.items())] if call.env else []
    if case.via == "python":
        keywords = {"model": call.model} | {
            name.replace("-", "_"): value for name, value in call.options.items()
        }
        program = "import json, sys, vllm; vllm.LLM(**json.loads(sys.argv[1]))"
        return "\n".join([*lines, shlex.join([*variables, "python", "-c", program, json.dumps(keywords)])])
    return "\n".join([*lines, shlex.join([*variables, "vllm", "serve", *call.words()])])


def _carried(case: EngineCase, model: str, draft: str) -> Files:
    folders = ((model, case.model_files), (draft, case.draft_files), (CARRIED_FOLDER, case.files))
    return {f"{folder}/{name}": text for folder, files in folders for name, text in files.items()}


def _folder(role: str, name: str) -> str:
    """vLLM guesses some things from a path, so a user's model keeps its name, as it does in a worker."""
    keeps_name = name and name != role and name not in PROFILES
    return f"{role}/{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:120]}" if keeps_name else role


def _model_files(folder: str, config: Config) -> Table:
    # A config may name a profile as if it were a Hub id. A folder of that name serves as well.
    named = sorted(set(re.findall(r'"profile/([\w-]+)"', json.dumps(config))) & PROFILES.keys())
    others: Table = {f"profile/{name}/config.json": PROFILES[name] for name in named}
    return {f"{folder}/config.json": config, **others} if config else others


def _write(path: str, content: Json) -> str:
    if isinstance(content, str):
        return f"printf %s {shlex.quote(content)} > {shlex.quote(path)}"
    # No line of JSON can be the bare word that ends the document.
    return f"cat > {path} <<'EOF'\n{json.dumps(content, indent=1)}\nEOF"
