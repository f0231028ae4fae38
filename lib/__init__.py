"""Async GRPO with rank-1 LoRA across separate machines."""
