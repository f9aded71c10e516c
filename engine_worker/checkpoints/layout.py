from engine_worker.checkpoints.files import in_layout as in_layout  # OLD NAME
