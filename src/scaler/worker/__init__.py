"""A worker group: the agent (`group`), what starts worker processes (`runtimes`), and what runs in them (`process`)."""
