"""TRANSITION"""

from gateway.cli.serve import worker_environments as worker_environments
