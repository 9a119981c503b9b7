"""Sending each state to a checkpoint that can read it."""
