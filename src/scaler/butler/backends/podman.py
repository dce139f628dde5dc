"""Worker groups as Podman containers."""

from scaler.butler.backends._engine import EngineBackend


class PodmanBackend(EngineBackend):
    program = "podman"

    def get_engine_options(self) -> list[str]:
        devices = [f"--device=nvidia.com/gpu={index}" for index in range(self.pool.gpus or 0)]
        time_limit = [f"--timeout={self.pool.time_limit_seconds}"] if self.pool.time_limit_seconds else []
        return [*devices, *time_limit]


BACKEND = PodmanBackend
