"""Plain data that passes between workers, oracles and reports."""
