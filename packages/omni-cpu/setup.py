"""Builds the C++ kernels. Everything else is in pyproject.toml."""

from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import setup

# No -march and no -ffast-math: one build runs on every processor, and keeps NaNs and infinities.
FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-pthread"]

ParallelCompile().install()
setup(
    cmdclass={"build_ext": build_ext},
    ext_modules=[
        Pybind11Extension(
            "omni_cpu._native",
            sorted(map(str, Path("csrc").glob("*.cpp"))),
            depends=sorted(map(str, Path("csrc").glob("*.h"))),
            cxx_std=17,
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            libraries=["dl"],
        )
    ],
)
