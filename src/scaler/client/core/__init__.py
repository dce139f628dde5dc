"""The client's decisions, with no I/O, clock, lock or thread. `state_machine` is the entry point."""
