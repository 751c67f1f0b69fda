"""How to run a graph on an input of some size, within a memory budget. All follows from the ops.

`program` turns nodes into the interpreter's steps, and `memory` says what those take. `regions`
follows halos back through a graph, for `strips` and `tiles`. `schedule` orders the passes of
strips, by a device's `rates`. `images` and `clips` choose among the plans of `planner`, and
`budget` fits one to the memory that there is.
"""
