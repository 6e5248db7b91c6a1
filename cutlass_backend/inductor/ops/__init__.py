"""Small ops that a rewrite needs and that Inductor cannot generate."""
