"""The `history` suite: a change must not undo an earlier fix."""
