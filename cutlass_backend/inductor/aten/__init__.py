"""What single ATen ops and their sizes mean. Nothing here looks at more than a node and its arguments."""
