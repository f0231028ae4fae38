"""The Hugging Face Jobs backend."""
