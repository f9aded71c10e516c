"""Reading a model's files: its config, tensors and tokenizer. No torch."""
