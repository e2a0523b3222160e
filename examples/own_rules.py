"""A rule of your own: vllm-harness fuzz config --oracles examples/own_rules.py"""

from vllm_harness import rule


@rule("our cache connector moves pages of at most 64 tokens")
def pages_fit_our_connector(trial):
    block_size = trial.outcome.facts["settings"]["cache_config.block_size"]
    if block_size > 64:
        return f"the engine settled on blocks of {block_size} tokens"
    return None


ORACLES = [pages_fit_our_connector]
