"""Everything that the harness patches, imports or reads in vLLM, and whether the target still has it.

A touchpoint is one name in vLLM, such as a function that we replace or a field that we read. `table.toml`
lists them all. A part is a kind of work, such as the `serve` stage, and a case needs some parts. A case that
needs a part with a missing touchpoint is `unsupported`.
"""
