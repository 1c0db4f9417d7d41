"""The Hugging Face Hub, with every transfer verified."""
