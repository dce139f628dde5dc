"""The module from which programs written for OpenGRIS Scaler import `SchedulerClusterCombo`."""

from scaler.cluster.local_cluster import SchedulerClusterCombo

__all__ = ["SchedulerClusterCombo"]
