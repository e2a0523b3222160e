"""Stand-ins for NVIDIA's libraries. Nothing here imports torch, which has to find them loaded."""
