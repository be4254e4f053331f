"""Builds the C++ kernels. Everything else is in pyproject.toml."""

import tempfile
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import setup
from setuptools.errors import CompileError, LinkError

# No -march and no -ffast-math: one build runs on every processor, and keeps NaNs and infinities.
FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno"]


class BuildWithOpenMp(build_ext):
    def build_extensions(self) -> None:
        if self.has_openmp():
            for extension in self.extensions:
                extension.extra_compile_args.append("-fopenmp")
                extension.extra_link_args.append("-fopenmp")
        super().build_extensions()

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text("#include <omp.h>\nint f() { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_shared_object(
                    objects, "probe.so", folder, extra_postargs=["-fopenmp"], target_lang="c++"
                )
            except (CompileError, LinkError):
                return False
        return True


ParallelCompile().install()
setup(
    cmdclass={"build_ext": BuildWithOpenMp},
    ext_modules=[
        Pybind11Extension(
            "omni_cpu._native",
            sorted(map(str, Path("csrc").glob("*.cpp"))),
            depends=sorted(map(str, Path("csrc").glob("*.h"))),
            cxx_std=17,
            extra_compile_args=FLAGS,
        )
    ],
)
