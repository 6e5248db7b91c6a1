"""A differential fuzzer: random programs, compiled with our pass, against eager. See docs/fuzzing.md."""
