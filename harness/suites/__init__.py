"""Each suite pairs the cases to try with the oracles that judge them."""
