"""Turns a program into C++ for Inductor's C++ wrapper, which AOTInductor packages and `cpp_wrapper` compiles."""
