"""Finding GEMMs in Inductor's graphs and replacing them."""
