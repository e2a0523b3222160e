"""`false` in a --config file is ignored."""

import tempfile
from pathlib import Path

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

file = Path(tempfile.mkdtemp(), "serve.yaml")
file.write_text("enable-prefix-caching: false")
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
value = parser.parse_args(["serve", "any-model", "--config", str(file)]).enable_prefix_caching
assert value is False, f"enable_prefix_caching is {value}"
