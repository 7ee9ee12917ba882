"""The worker process: the scheduler, and the runner that carries out its plans."""
