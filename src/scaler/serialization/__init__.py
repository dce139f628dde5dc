"""Converts Python objects to payloads and back. Clients and worker processes use this; the scheduler never does.

Libraries are pickled by name. The user's code is pickled once, apart from the tasks that use it:

- A *definition* is a namespace, a class, a named function, a cached function, an enum member or a context variable.
  It has one identity in every process, and a payload refers to it by a *token* (`registry`, `definitions`).
- A *slot* is one named value of a definition: a global, a class attribute, a function's code or state (`slots`).
- A *context* lists the definitions and the slot values that a task can reach (`context`). The client builds it
  (`capture`), and builds it again only if a `snapshot` shows a change.
- A worker imports the user's modules from their source (`sources`, `importer`), and then writes each slot whose value
  the client has changed (`installer`). The script is a module without a source.
"""
