"""What the pass knows about a graph, and the values in which it describes parts of one."""
