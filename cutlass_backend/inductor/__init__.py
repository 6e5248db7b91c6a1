"""Finding GEMMs in Inductor's graphs and replacing them. Nothing else imports torch._inductor."""
