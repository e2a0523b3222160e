from vllm_harness.suites.config.plan import ConfigSuite
class ModelsSuite(ConfigSuite):
    NAME="models"
