"""MTP crashes unless num_speculative_tokens is given, though the model's config has a default."""

import tempfile

from transformers import DeepseekV3Config
from vllm import EngineArgs

if __name__ == "__main__":
    model = tempfile.mkdtemp()
    DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"], num_nextn_predict_layers=1).save_pretrained(
        model
    )
    arguments = EngineArgs(model, speculative_config={"method": "mtp"}, skip_tokenizer_init=True)
    assert arguments.create_engine_config().speculative_config.num_speculative_tokens == 1
