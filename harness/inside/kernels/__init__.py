"""The worker of the kernels suite."""
