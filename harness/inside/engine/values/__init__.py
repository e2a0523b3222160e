"""The `run` stage: real weights, real requests, and what their answers are compared with."""
