"""Evaluation, rendering and export of trained policies: the implementation of evaluate.py."""
