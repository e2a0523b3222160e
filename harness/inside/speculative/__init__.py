"""The run stage and the rejection sampler, inside the target."""
