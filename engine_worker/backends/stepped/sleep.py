from engine_worker.backends.stepped.backend import change_memory

go_to_depth = change_memory
