"""Installs templates/ inside the package. All other metadata is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

TEMPLATES = ["cutlass_backend.templates"] + [
    f"cutlass_backend.templates.{folder}" for folder in find_namespace_packages("templates")
]

setup(
    packages=find_packages(include=["cutlass_backend*"]) + TEMPLATES,
    package_dir={"cutlass_backend": "cutlass_backend", "cutlass_backend.templates": "templates"},
    package_data={"cutlass_backend": ["py.typed"], **{package: ["*.*"] for package in TEMPLATES}},
)
