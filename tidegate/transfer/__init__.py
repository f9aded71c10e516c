"""What a trainer and a worker share in order to move tensors from one to the other."""
