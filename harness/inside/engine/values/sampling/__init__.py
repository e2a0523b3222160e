"""Checks that each feature of a request means what it says.

`asks` turns a case's requests into tokens and texts, `serving` sends them, and the other modules judge the
answers from the logits that transformers gives for the same text. Each failure is a *breach* of one feature.
"""
