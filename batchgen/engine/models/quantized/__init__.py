"""Quantized checkpoints, whose matrices are unpacked as they load."""
