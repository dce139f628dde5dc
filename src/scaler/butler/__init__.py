"""The built-in Butler: an HTTP service that starts and stops worker groups for a scheduler.

A request passes through `server` (HTTP), `service` (threads and clock), `request_planner` (pool selection),
`pool_state` (group lifecycle), `provisioner` and `launch` (the worker command), and one of `backends` (provider calls).
`request_planner`, `group_sizing` and `pool_state` make every decision, with no I/O and no clock.

Each `[[pool]]` table has a `Pool` (settings), a `Scope` (resource names and labels), a `Backend` (provider calls), a
`Provisioner` (which combines those three) and a `PoolState` (its current groups).
"""
