"""A simulated worker that reports none of its backend's features. Run in place of the worker's."""

from engine_worker import main
from engine_worker.backends.stepped.backend import SteppedBackend

if __name__ == "__main__":
    SteppedBackend.features = ()
    main.main()
