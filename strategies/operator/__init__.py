"""Cases for the Triton kernels that are not attention: LoRA, experts, and layers with a state."""
