"""Worker groups as Docker containers."""

from scaler.butler.backends._engine import EngineBackend


class DockerBackend(EngineBackend):
    program = "docker"

    def get_engine_options(self) -> list[str]:
        return [f"--gpus={self.pool.gpus}"] if self.pool.gpus else []


BACKEND = DockerBackend
