#include <algorithm>
#include <stdexcept>

#include "gemm.h"

namespace omni::gemm {

namespace avx512_vnni { extern const GemmKernels kernels; }
namespace avx512 { extern const GemmKernels kernels; }
namespace avx2 { extern const GemmKernels kernels; }
namespace dotprod { extern const GemmKernels kernels; }
namespace portable { extern const GemmKernels kernels; }

const GemmKernels& kernels_for(const std::string& isa) {
  static const std::vector<std::string> supported = integer_instruction_sets();
  static const GemmKernels* const builds[] = {
#if defined(__x86_64__)
      &avx512_vnni::kernels, &avx512::kernels, &avx2::kernels,
#elif defined(__aarch64__)
      &dotprod::kernels,
#endif
      &portable::kernels};
  if (std::count(supported.begin(), supported.end(), isa))
    for (const GemmKernels* kernels : builds)
      if (isa == kernels->name) return *kernels;
  throw std::invalid_argument("this processor cannot run '" + isa + "'");
}

}  // namespace omni::gemm
