"""Records which code each fixed case enters on the pinned release, for `check --since` to start from.

Run it after a new release is pinned, or after the fixed cases change. It takes about as long as `check`.
"""
