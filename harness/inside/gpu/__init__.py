"""The software GPU. It sits below vLLM, where hardware does, and knows nothing of cases."""
