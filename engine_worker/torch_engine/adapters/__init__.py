"""LoRA adapters: many of them, and the base model, in one batch."""
